name: blind
