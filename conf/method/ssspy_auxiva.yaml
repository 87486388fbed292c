name: torchbss.experiments.baselines.ssspy.auxiva
label: ssspy_auxiva
n_iter: 50
