# The array of both papers.
shape: line
n_mics: null # one a source, and at least two
spacing: 0.04
