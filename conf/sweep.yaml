# A list of values, as in `method=auxiva,ilrma room.rt60=0.2,0.4`, sweeps over them.
# Where a comment says "range", [low, high] is drawn anew for each scene and a number is fixed.
defaults:
  - sweep_schema
  - _self_
  - prior: none
  - method: auto
  - room: random
  - array: line
  - corpus: demo
  - launcher: local
  - experiment: null

n_scenes: null # 10, or all of a dataset
n_sources: 2
seconds: 8
sample_rate: 16000
level: [-2.5, 2.5] # range: dB, for each talker
snr: 40 # range: dB of all talkers over all noise; null for none
noise:
  path: null # a folder of recorded noise; null: white sensor noise alone
turns:
  seconds: null # range: of each turn; null: everybody talks throughout
movement:
  degrees: 0 # range: how far talker 0 walks round the array
early: null # seconds after the direct sound that the references keep; null: every echo
n_rooms: null # scenes take this many rooms in turn, so fewer are simulated; null: a room each
seed: 0
dataset:
  path: null # existing mixtures in place of all the above: a folder with mix, s1 and s2, or a CSV manifest

# The columns of the LaTeX and Markdown tables. Also stoi, estoi, pesq, wer, der, time and module.function.
metrics: [sdr, sdr_improvement, sir, sar]

out: runs/sweep # the same command resumes here
cache: runs/responses # simulated responses, shared by all runs; null for none
cache_gb: 2 # past this size, the oldest are removed
size: quick # or full: the size of an `experiment`
plot: [sdr_improvement, sir_improvement]

device: auto # a GPU if there is one
supply: auto # of rooms and speech: host (pyroomacoustics), device (torch), or auto, which is the device on a GPU
batch_size: null # 2 on a CPU; on a GPU, up to 256 as its memory allows, or 32 of a dataset
workers: null # processes in each job; one for each thread that torch would use
shards: 1 # jobs for each cell
stop_on_failure: false

hydra:
  mode: MULTIRUN
  job:
    name: sweep
  output_subdir: null
  sweep:
    dir: ${expanded:${out}}/logs/${now:%Y-%m-%d_%H-%M-%S}
  sweeper:
    params:
      shard: range(${shards})
  callbacks:
    supervisor:
      _target_: torchbss.experiments.app.Supervisor
  help:
    template: |
      Separate and score seeded scenes, then print a table and draw a figure.

        torchbss sweep method=auxiva,ilrma room.rt60=0.2,0.4 n_scenes=50
        torchbss sweep experiment=map_ica size=full launcher=joblib
        torchbss sweep method.name=mine.separate dataset.path=wav16k/min/tt 'metrics=[sdr,stoi,pesq]'
        torchbss sweep --config-dir my_conf method=mine

      Groups (group=option):
      $APP_CONFIG_GROUPS
      Settings (key=value, and +method.options.key=value for a method's other keywords):
      $CONFIG
