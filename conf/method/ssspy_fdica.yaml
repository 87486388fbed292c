name: torchbss.experiments.baselines.ssspy.fdica
label: ssspy_fdica
n_iter: 50
