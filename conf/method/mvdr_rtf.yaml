name: mvdr_rtf
