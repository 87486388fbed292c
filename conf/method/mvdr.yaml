name: mvdr
