name: torchbss.experiments.baselines.pyroomacoustics.fastmnmf2
label: pyroomacoustics_fastmnmf2
n_iter: 50
