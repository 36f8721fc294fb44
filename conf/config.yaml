# Every key, at its default. The files of a group set only what differs.
defaults:
  - _self_
  - model: tiny
  - adapter: none
  - data: null
  - parallel: ddp
  - precision: fp32
  - checkpoint: null
  - launcher: local
  - hardware: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run:
  dir: null # the run folder; null: runs/<model>-<hash of the settings that decide the result>
  seed: 0 # decides the initial weights and the order of samples
  init_from: null # a checkpoint or run folder to branch from
  init_optimizer: true # a branch takes the optimizer's state along with the weights

model:
  name: tiny # starts the default run folder's name
  source: null # for model=pretrained: a Hugging Face hub name or a folder, which gives the shape and the weights
  revision: null # of the source: a branch, tag or commit; the launch pins it
  family: llama # llama, mistral, qwen2, qwen3, or gpt2: learned positions, LayerNorm, GELU and biases
  dim: 128 # width of the residual stream
  n_layers: 4 # decoder blocks
  n_heads: 4 # attention heads
  n_kv_heads: null # key and value heads; null: n_heads
  head_size: null # width of a head; null: dim / n_heads
  ffn_dim: null # width of the feed-forward layer; null: 8/3 of dim, rounded up to a multiple of 128 (gpt2: 4 x dim)
  vocab_size: null # rows of the embedding; null: the tokenizer's size
  tie_embeddings: false # the output head is the embedding
  norm_eps: 1.0e-5 # the norms' epsilon
  rope_theta: 10000.0 # base of the rotary frequencies
  rope_scaling: null # factor that stretches rotary wavelengths for long contexts; null: none
  rope_type: llama3 # linear stretches all wavelengths; llama3 only the long ones
  rope_context: 8192 # llama3: the context before stretching, in tokens
  rope_low: 1.0 # llama3: waves with fewer turns in that context are stretched in full
  rope_high: 4.0 # llama3: waves with more are left alone
  max_positions: null # gpt2: rows of the position table, so the longest sequence; null: data.seq_len

adapter:
  kind: none # set by adapter=none|lora|qlora
  rank: 16 # inner width of each update
  alpha: 32.0 # updates are scaled by alpha / rank
  dropout: 0.0 # share of an adapter's inputs that is dropped
  targets: [all] # all, or some of q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj

data:
  path: null # a file, folder, glob or hf:NAME, or a list of them; null: the source of Python's standard library
  weights: [] # each path's share of the samples; []: by size
  columns: {} # other names for the columns that are read: data.columns.text=body
  chat_template: null # a Jinja file; null: the tokenizer's, or a plain one if it has none
  tokenizer: bytes # bytes, model (that of model.source), a Hugging Face hub name, or a folder
  seq_len: 128 # tokens in a sequence
  val_fraction: 0.01 # share of the tokens, taken from the end, that is held out; 0: none
  val_path: null # a file, folder, glob or hf:NAME to evaluate on instead
  cache_dir: null # where tokens are kept, visible to all nodes; null: ~/.cache/keepstep
  login_node_limit: 256M # with launcher=slurm, a larger source is tokenized by a job array
  prepare_jobs: 64 # tasks in that array, at most

train:
  steps: null # length of the run; with none of steps, tokens and epochs: 200, or one epoch of a pretrained model
  tokens: null # length in tokens, rounded up to whole steps
  epochs: null # length in passes over the data, rounded up to whole steps
  global_batch: 24 # sequences in a step, over all ranks; 0: enough for 32 steps in an epoch, from 1 to 32
  micro_batch: null # sequences in one forward pass of a rank; null: up to 8,192 tokens, and fewer to fill a pipeline
  compile: null # torch.compile each block, and the loss; null: on GPUs only
  recompute: none # trade time for memory: none, selective (all but attention and every other product) or full
  deterministic: false # repeatable GPU kernels, at some cost in speed (CPU kernels always are)
  device: auto # auto, cpu or cuda

optim:
  lr: 1.0e-3 # peak learning rate
  schedule: cosine # after the warm-up: cosine, or wsd (stable, then a linear decay)
  warmup_steps: null # steps of linear warm-up; null: a tenth of the run, at most 2,000
  decay_fraction: 0.2 # wsd: share of the run that decays
  min_lr_fraction: 0.1 # the last step's rate, as a share of lr
  beta1: 0.9 # decay of Adam's first moment
  beta2: 0.95 # decay of Adam's second moment
  eps: 1.0e-8 # Adam's epsilon
  weight_decay: 0.1 # on matrices only
  grad_clip: 1.0 # largest global gradient norm; 0: no clipping
  custom: {} # another optimizer, and its arguments: optim.custom._target_=torch.optim.SGD optim.custom.momentum=0.9

eval:
  every: 100 # steps between evaluations; 0: only after the last step
  max_samples: 2048 # held-out sequences to use at most, evenly spread
  target_loss: null # finish at the first evaluation that is this low, and report the time that it took

parallel: # data parallelism takes the ranks that tp and pp leave
  kind: ddp # set by parallel=ddp|fsdp|hsdp|zero3
  tp: 1 # ranks of one node that split each layer, with sequence and loss parallelism
  pp: 1 # ranks in a pipeline
  schedule: 1f1b # of the pipeline: 1f1b, or interleaved
  stages_per_rank: 2 # interleaved: more stages shrink the bubble, and send more activations
  shards: null # hsdp: data-parallel ranks that share one replica; null: those of a node
  offload_optimizer: false # zero3: keep master weights and Adam in host memory, and update them there

precision:
  kind: fp32 # set by precision=fp32|bf16|fp8
  scaling: tensorwise # fp8: one scale for a tensor, or rowwise: one for each row
  min_width: null # fp8: narrower layers stay in bf16; null: model.dim, at most 2,048

checkpoint: # every: a number of steps, a duration (90s, 15m), auto or never
  memory:
    every: auto # auto: as often as 1% of the time allows
    limit: null # most host memory for snapshots on a node (64GB); null: what the job has to spare
  local:
    every: auto # auto: from the measured cost, within drive_writes_per_day
    dir: null # a folder on each node's own disk; null: the node's $TMPDIR or /tmp
    drive_writes_per_day: 0.5 # auto writes at most this many times the disk's size in a day
  shared:
    every: auto # auto: from the measured cost and the failure rate, at most 30m
    keep: 3 # how many of the newest checkpoints stay
    keep_every: null # also save and keep a milestone every this many steps

launcher:
  kind: local # set by launcher=local|slurm|manual
  nodes: 1 # nodes that train; local: agents on this machine that act as nodes
  spares: 0 # more nodes in the job, that wait to take a failed node's place
  min_nodes: null # with no spare left, go on with as few as this; null: start a new job instead
  exclusions: null # the file of excluded nodes; null: ~/.local/state/keepstep/exclusions.json, or a local run's own
  procs_per_node: null # workers on a node; null: one per GPU, or as few as the layout takes
  interface: null # network interface for agents, gloo and NCCL; null: that of the host name
  env: {} # environment variables for the workers: launcher.env.NCCL_DEBUG=INFO
  # The rest is for SLURM. null leaves an option to the site's default.
  partition: null # --partition
  account: null # --account
  qos: null # --qos
  constraint: null # --constraint
  time: 4h # the job's time limit: 90m, 2d or '12:00:00'
  lead_time: auto # start the last save this long before the time limit; auto: from the measured save
  gpus_per_node: null # --gpus-per-node: 8 or h100:8
  cpus_per_node: null # cores on a node; null: 4 per GPU, or 1 per worker
  mem: null # host memory on a node: 500G, or 0 for all of it
  mail_user: null # --mail-user
  mail_type: null # --mail-type; null: END,FAIL if mail_user is set
  setup: [] # shell lines to run before srun: ['module load cuda']
  sbatch: {} # any other sbatch option: launcher.sbatch.exclusive=true
  srun: {} # any other srun option: launcher.srun.container-image=/images/torch.sqsh
  python: null # the interpreter on the nodes; null: the one that submits
  dry_run: false # print the sbatch script and submit nothing

recovery:
  max_restarts: 10 # restarts in a row with no new step before the run fails
  hang_timeout: auto # a step that takes this long is a hang; auto: ten times the slowest recent step, at least 30s
  node_timeout: auto # a node that is silent this long is lost; auto: 10s, and 1s for each 100 nodes
  exclude_for: 1d # how long a blamed node stays excluded
  slow_factor: 1.3 # a node is slow if it computes this many times longer than the median of the others
  slow_after: 3m # and has done so for this long
  spike: 1.0 # a loss this far above the highest of the last 50 steps is replayed; 0: never
  skip_spikes: false # skip the batch of a spike that recurs, which changes the result
  max_skipped_batches: 10 # the run fails rather than skip more
  on_event: [] # a program and its arguments, called with each event as JSON on standard input

monitor:
  peak_tflops: null # a device's dense BF16 rate, for MFU; null: by the GPU's name, or unknown
  profile_steps: [] # steps of which torch's profiler writes a trace into traces/
  profile_ranks: [0] # the ranks that do so
  prometheus_file: null # a *.prom file for node_exporter, which the leader rewrites every 10s

wandb:
  mode: offline # online uploads as the run goes; offline (or disabled) leaves that to `keepstep sync`
  project: keepstep # in W&B
  entity: null # the team or user; null: the key's default
  name: null # null: that of the run folder

hardware: # set by hardware=NAME, for `keepstep plan` and the warning of a run that will not fit. Rates are per GPU.
  name: null # null: guessed from the GPU that the launcher names or finds, or else h100
  source: null # where the figures come from
  unsure: {} # the keys whose figures are only announced, or assumed
  gpus_per_node: 8 # unless the launcher says
  host_gib: 2048 # a node's own memory, unless launcher.mem says
  memory_gib: null # of one GPU
  memory_tb_s: null # its bandwidth, in TB/s
  bf16_tflops: null # the data sheet's dense rate
  fp8_tflops: null # the same; null: it has no FP8
  matmul_tflops: null # the best measured BF16 product; null: 0.8 of the data sheet's
  matmul_fp8_tflops: null # the same in FP8; null: 0.7 of the data sheet's
  attention_tflops: null # measured, forward and backward; null: 0.42 of matmul_tflops
  link_gb_s: null # inside a node, in GB/s each way
  network_gbit_s: null # between nodes, in Gbit/s
  watts: null # at full load; null: unknown
  node_price: null # with its share of network and storage; null: unknown
  node_rent_per_month: null # in the same currency; null: unknown

plan: # what `keepstep plan` is asked, and what it assumes
  tokens: null # to train on; null: train.tokens or train.steps, or 20 for each parameter (1e8 for a pretrained model)
  days: null # a deadline to size the cluster from; null: judge the nodes and layout as configured
  max_nodes: 16384 # the most that a deadline may take
  measured_run: null # a run folder from this hardware, whose speed corrects the model's
  reserve: 0.1 # share of a GPU's memory that is left to CUDA, NCCL and the allocator's cache
  logit_bytes: 0 # held for each logit by another trainer: 14 for torch's plain loss, 4 compiled; 0: keepstep's chunks
  matmul_efficiency: 0.75 # share of hardware.matmul_tflops that a training step's products sustain
  memory_efficiency: 0.8 # share of the memory's bandwidth that the other kernels reach
  fabric_efficiency: 0.8 # share of a link's rate that collectives reach
  hop_microseconds: 5 # latency of each hop of a ring
  host_gb_s: 20 # from a GPU to host memory, in GB/s
  disk_gb_s: 2 # writes to a node's disk, in GB/s
  disk_tb: 8 # that disk's size, in TB
  storage_gb_s: 20 # writes to shared storage from all nodes, in GB/s
  gpu_days_per_failure: 2112 # Llama 3: 419 interruptions in 54 days on 16,384 GPUs (arXiv 2407.21783, table 5)
  node_share: 0.77 # of failures, those that take a node out: 321 of the 419
  job_share: 0.08 # those that end the job and its upper tiers: the 35 of switches and cables. The rest restart in place.
  restart_seconds: 60 # from noticing a failure to training again
  startup_seconds: 180 # from a job's start to its first step
  queue_seconds: 300 # the wait for each job
  spare_cover: 0.99 # share of jobs in which the spares are to suffice
  power_overhead: 2 # power at the meter, over that of the GPUs: hosts, network and cooling
  price_per_kwh: 0.1 # of electricity
  life_years: 4 # over which an owned node is written off
  upkeep_per_year: 0.1 # room, support and staff, as a share of a node's price
  utilisation: 0.7 # share of its life in which an owned node is busy

hydra:
  output_subdir: null
  run:
    dir: .
  sweep: # Hydra writes its own files here; launch/compose.py names a temporary folder
    dir: ${oc.env:KEEPSTEP_HYDRA_DIR,.}
    subdir: .
  job:
    name: keepstep
    chdir: false
  help:
    app_name: keepstep run
    template: |
      usage: keepstep run [KEY=VALUE ...] [GROUP=OPTION ...] [--multirun] [--config-dir DIR] [--cfg job]

      Start a run, or continue it, or say that it is finished.

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG
      Hydra's own flags: keepstep run --hydra-help
