shape: line
n_mics: null # one a source, and at least two
spacing: 0.08 # range: metres between neighbours
