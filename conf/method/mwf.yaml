name: mwf
