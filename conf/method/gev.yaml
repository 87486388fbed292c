name: gev
