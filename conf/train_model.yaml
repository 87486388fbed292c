# Fine-tunes or trains the network of method=auto. The scenes' settings are those of sweep.yaml.
defaults:
  - train_model_schema
  - corpus: demo
  - _self_
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

start: shipped # or a model's file, or null for random weights
part_options: {} # with start=null: keywords of Refiner
noise:
  path: null # a folder of noise; without one there is only white noise
  point_level: [-15, 3]
sounds:
  path: null # a folder of music and other sources that are not speech

seconds: 6
level: [-4, 4]
room:
  rt60: [0.15, 0.5]
  size: [[5.5, 9], [5, 7], [2.6, 3.4]]
  distance: [0.7, 2]
  sector: [15, 165]
array:
  spacing: [0.03, 0.14]
n_rooms: 30 # of each kind
# Scenes take these changes in turn. `method` separates them, and the first `n_sounds` sources come from sounds.path.
kinds:
  - {n_sources: 2, snr: [5, 22]}
  - {n_sources: 2, snr: [3, 18], array: &four {shape: circle, n_mics: 4, spacing: [0.03, 0.09]}, room: &round {sector: [0, 360]}}
  - {n_sources: 2, snr: [28, 45], room: &dry {rt60: [0.15, 0.4]}}
  - {n_sources: 1, snr: [-3, 12], array: *four, room: *round}
  - {n_sources: 3, snr: [25, 45], seconds: 8, room: *dry}
  - {n_sources: 3, snr: [18, 40], array: {n_mics: 2}, room: *dry}
  - {n_sources: 3, snr: [5, 20], array: &six {shape: circle, n_mics: 6, spacing: [0.03, 0.1]}, room: *round}
  - {n_sources: 2, snr: [12, 35], array: *four, room: {rt60: [0.15, 0.32], sector: [0, 360], separation: 60}, movement: {degrees: [15, 50]}, n_rooms: 14}
  - {n_sources: 4, snr: [25, 45], seconds: 8, room: *dry}
  - {n_sources: 2, snr: [15, 45], seconds: 3, array: {n_mics: 4}}
  - {n_sources: 3, snr: [8, 25], seconds: 12, array: *four, room: *round, turns: &turns {seconds: [2, 6], gap: [-2.5, 1]}, method: full_rank}
  - {n_sources: 3, snr: [10, 25], seconds: 12, array: {n_mics: 2}, turns: *turns, method: full_rank}
  - {n_sources: 2, snr: [8, 25], seconds: 10, array: *six, room: *round, turns: *turns}
  - {n_sources: 1, snr: [0, 35]}
  - {n_sources: 2, snr: [15, 45], room: *dry, n_sounds: 1}
  - {n_sources: 2, snr: [15, 45], room: *dry, n_sounds: 2}

sample_rate: 16000
seed: 0
n_train: 400 # scenes; each keeps about 2 MB under `out`
n_test: 48
held_out: 0.1 # the share of the talkers and noises that only the test hears

steps: 500 # more of them go on from the checkpoint
batch_size: 8 # crops of 2 s
learning_rate: 3e-4 # falling as a cosine

out: runs/model # the same command resumes here
checkpoint_every: 50 # steps
cache: runs/responses
device: auto # a GPU if there is one
workers: 0 # processes that simulate and separate scenes

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/train-sweeps
  help:
    template: |
      Fine-tune or train the network of method=auto, and score it on held-out talkers.

        torchbss train corpus.path=SPEECH noise.path=NOISE
        torchbss train --config-name train_shipped corpus.path=SPEECH noise.path=NOISE sounds.path=MUSIC

      Settings (key=value):
      $CONFIG
