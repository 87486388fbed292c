name: torchbss.experiments.baselines.ssspy.ilrma
label: ssspy_ilrma
n_iter: 50
