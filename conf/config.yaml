# Every key, at its default. The files of a group set only what differs.
# `keepstep run --help GROUP` prints these comments, so keep each on its key's line.
defaults:
  - _self_
  - model: tiny
  - adapter: none
  - data: null
  - optim: adamw
  - parallel: ddp
  - precision: auto
  - checkpoint: null
  - launcher: local
  - hardware: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run: # the run folder, the seed and branching
  dir: null # the run folder; null: runs/<model>-<hash of the settings that affect the result>
  seed: 0 # seeds the initial weights and the order of samples
  init_from: null # a checkpoint, run folder or URL to start from, as a new run, with its settings unless it is a script's; null: start afresh
  init_optimizer: true # with init_from, load the optimizer's state as well as the weights

model: # the architecture, or the pretrained model to load
  name: tiny # the first part of the default run folder's name
  source: null # for model=pretrained or model=transformers: a Hugging Face hub name or a folder, which gives the shape and the weights
  revision: null # the source's branch, tag or commit, pinned at launch; null: its default branch
  implementation: keepstep # whose code runs model.source: keepstep's decoder, or transformers; set by model=transformers
  init: pretrained # for model=transformers: start from the source's weights, or from random ones and its config alone
  trust_remote_code: false # for model=transformers: run the Python files that come with the source
  custom: {} # your own model, and its arguments: model.custom._target_=mine.build model.custom.width=256
  # The keys below describe keepstep's decoder. Only vocab_size applies to other models too.
  family: llama # llama, mistral, qwen2, qwen3, or gpt2: learned positions, LayerNorm, GELU and biases
  dim: 128 # hidden size: the width of the residual stream
  n_layers: 4 # number of decoder blocks
  n_heads: 4 # number of attention heads
  n_kv_heads: null # number of key and value heads; null: n_heads
  head_size: null # width of a head; null: dim / n_heads
  ffn_dim: null # width of the feed-forward layer; null: 8/3 of dim, rounded up to a multiple of 128 (gpt2: 4 x dim)
  vocab_size: null # rows of the embedding; null: the tokenizer's size
  tie_embeddings: false # share weights between the embedding and the output head
  norm_eps: 1.0e-5 # epsilon of the normalization layers
  qk_norm: false # normalize each head's queries and keys, as family=qwen3 always does
  init_std: 0.02 # standard deviation of the initial weights; o_proj and down_proj get it over sqrt(2 x n_layers)
  rope_theta: 10000.0 # base of the rotary frequencies
  rope_scaling: null # factor that stretches rotary wavelengths for long contexts; null: none
  rope_type: llama3 # linear stretches all wavelengths; llama3 only the long ones
  rope_context: 8192 # for rope_type=llama3: the context before stretching, in tokens
  rope_low: 1.0 # for rope_type=llama3: frequencies with fewer cycles in that context are stretched in full
  rope_high: 4.0 # for rope_type=llama3: frequencies with more cycles in that context are not stretched
  max_positions: null # for family=gpt2: learned positions, so the longest sequence, in tokens; null: data.seq_len

adapter: # LoRA and QLoRA fine-tuning
  kind: none # the kind of adapter; set by adapter=none|lora|qlora
  rank: 16 # rank of each low-rank update
  alpha: 32.0 # updates are scaled by alpha / rank
  dropout: 0.0 # dropout probability on the adapters' inputs
  targets: [all] # layers to adapt: all of the blocks' linear layers, or some, such as q_proj and v_proj; and a mixture's experts
  tokens: [] # tokens, or their ids, whose rows of the embedding and the head train too; data.added_tokens always do
  modules_to_save: [] # embed_tokens, lm_head or both, to train them in full

data: # the training data, its tokenizer and the validation split
  path: null # a file, folder, glob, URL or hf:NAME, or a list of them; null: the source of Python's standard library
  weights: [] # each path's share of the samples, which may be 0; []: in proportion to size
  columns: {} # maps the expected columns to the data's own: data.columns.text=body; null leaves one out
  chat_template: null # a Jinja file that formats chats; null: the tokenizer's, or a plain one if it has none
  tokenizer: bytes # bytes, model (that of model.source), a Hugging Face hub name, or a folder
  added_tokens: [] # special tokens to add to the tokenizer; a pretrained model grows to fit them
  seq_len: 128 # tokens in a sequence
  val_fraction: 0.01 # fraction of the tokens, taken from the end, that is held out for validation; 0: none
  val_path: null # a file, folder, glob or hf:NAME to validate on; null: use val_fraction
  cache_dir: null # a folder for tokenized data, visible to all nodes; null: ~/.cache/keepstep
  login_node_limit: 256M # with launcher=slurm, a source of more bytes than this is tokenized by a job array
  prepare_jobs: 64 # the most tasks in that job array
  stages: [] # mixes that take over at a count of tokens: [{at: 1e9, weights: [1, 3]}, {at: 2e9, path: [math/]}]

train: # the run's length, the batch size, and how a step is computed
  steps: null # length in steps; with none of steps, tokens and epochs: 200, or one epoch of a pretrained model
  tokens: null # length in tokens, rounded up to whole steps; it holds through a change of the batch
  epochs: null # length in passes over the data, rounded up to whole steps
  global_batch: 24 # sequences in a step, over all ranks; 0: enough for 32 steps in an epoch, from 1 to 32
  micro_batch: null # sequences in one forward pass of a rank; null: up to 8,192 tokens, and fewer to fill a pipeline
  compile: null # torch.compile each block, and the loss; null: on GPUs only
  recompute: none # activation checkpointing: none, selective (keeps attention and every other matmul) or full
  deterministic: null # use GPU kernels that repeat their bits, so that a restart changes nothing; null: on, except for your own script
  attention: null # the deterministic kernel for long causal attention on a GPU: flex, sdpa, or cudnn (needs keepstep[cudnn]); null: flex
  device: auto # where to train: cpu, cuda, or auto for GPUs if there are any or the job has asked for them
  batch_ramp: [] # smaller batches until a count of tokens: [{batch: 8, until: 1e8}]; add `increment: 8` to rise evenly

loss: # what training minimizes. val_loss is always the plain cross-entropy.
  z_weight: 0.0 # weight of the z-loss, the square of the log of the softmax's denominator; PaLM has 1e-4
  custom: {} # a function in place of cross-entropy, and its arguments: loss.custom._target_=mine.focal loss.custom.gamma=2
  balance_over: batch # for a mixture of experts: the balancing loss evens out each step's whole batch, or each sequence

optim: # the optimizer and the learning-rate schedule
  kind: adamw # the optimizer; set by optim=adamw|muon
  lr: 1.0e-3 # peak learning rate
  schedule: cosine # after the warm-up: cosine, linear, constant, or wsd (stable, then a linear decay)
  warmup_steps: null # steps of linear warm-up; null: a tenth of the run, at most 2,000
  decay_fraction: 0.2 # for schedule=wsd: fraction of the run over which the rate decays
  min_lr_fraction: 0.1 # the last step's learning rate, as a fraction of lr
  beta1: 0.9 # decay of Adam's first moment
  beta2: 0.95 # decay of Adam's second moment
  eps: 1.0e-8 # Adam's epsilon
  momentum: 0.95 # for optim=muon: decay of the hidden matrices' momentum
  weight_decay: 0.1 # weight decay, applied to matrices only
  groups: [] # rate and decay by parameter name; the first match counts: [{match: '*embed*', lr_scale: 2, weight_decay: 0}]
  router_bias_rate: 1.0e-3 # for a mixture whose routers have a bias: how far it moves in a step, against an expert's load
  grad_clip: 1.0 # largest global gradient norm; 0: no clipping
  custom: {} # another optimizer, and its arguments: optim.custom._target_=torch.optim.SGD optim.custom.momentum=0.9

eval: # evaluation on the validation data
  every: 100 # steps between evaluations; 0: only after the last step
  max_samples: 2048 # the most validation sequences to use, evenly spread
  target_loss: null # finish once the validation loss is this low, and report the time taken; null: no target
  sets: {} # more held-out sets, each with its own val_loss/NAME: eval.sets.math=math.jsonl
  prompts: [] # up to 16 texts, whose greedy replies are logged at each evaluation
  plain_prompts: false # with fine-tuning data, continue the prompts as they are, and not as chat messages
  max_new_tokens: 64 # the longest of those replies, in tokens

parallel: # the parallel layout. Data parallelism takes the ranks that tp, cp and pp leave.
  kind: ddp # the kind of data parallelism; set by parallel=ddp|fsdp|hsdp|zero3
  tp: 1 # tensor-parallel ranks, within one node; includes sequence and loss parallelism
  cp: 1 # context-parallel ranks, which each hold a part of every sequence
  ep: 1 # for a mixture: data-parallel ranks among which each layer's experts are divided
  pp: 1 # pipeline-parallel ranks
  schedule: 1f1b # the pipeline's schedule: 1f1b or interleaved
  stages_per_rank: 2 # for schedule=interleaved: stages on a rank. More shrink the bubble, and send more activations.
  shards: null # for hsdp: data-parallel ranks that shard one replica; null: those of a node
  offload_optimizer: false # for zero3: keep master weights and Adam's state in host memory, and update them there

precision: # the number format of training
  kind: fp32 # the format of the matmuls; set by precision=auto|fp32|bf16|fp8|mxfp8|nvfp4
  scaling: tensorwise # for fp8: one scale for each tensor (tensorwise), or for each row (rowwise)
  min_width: null # layers with fewer features stay in bf16; null: for fp8 model.dim, at most 2,048, and for mxfp8 and nvfp4 no limit
  first_bf16_blocks: null # for nvfp4: blocks at the start that stay in bf16; null: 2 in 62, rounded
  last_bf16_blocks: null # for nvfp4: blocks at the end that stay in bf16; null: 8 in 62, rounded up

checkpoint: # the tiers. Each `every` is a number of steps, a duration (90s, 15m), auto or never.
  memory: # snapshots in host memory
    every: auto # interval between snapshots; auto: as often as 1% of the training time allows, or more if failures are frequent
    limit: null # the most host memory for snapshots on a node, as in 64GB; null: what the job has to spare
  peer: # replicas of the snapshots in another node's memory
    every: auto # interval between replicas; auto: each snapshot, as far as network_share allows
    network_share: 0.1 # every=auto sends for at most this share of the time
  local: # copies on each node's own disk
    every: auto # interval between copies; auto: from their measured cost, within drive_writes_per_day
    dir: null # a folder on each node's own disk; null: the node's $TMPDIR or /tmp
    drive_writes_per_day: 0.5 # every=auto writes at most this many times the disk's size in a day
  shared: # checkpoints in the run folder, on shared storage
    every: auto # interval between checkpoints; auto: from their measured cost and the failure rate, at most 30m
    keep: 3 # how many of the newest checkpoints to keep
    keep_every: null # also save a checkpoint every this many steps, and never prune it; null: none
    keep_best: null # also save and keep the step at which this is lowest: val_loss or val_loss/NAME; null: none
  remote: # copies of shared checkpoints in object storage, with the config, code and records
    url: null # a prefix for this run alone: s3://bucket/prefix, gs://bucket/prefix or any fsspec URL; null: none
    every: auto # interval between uploads, beside milestones, stops and the last step; auto: each shared checkpoint
    keep: 3 # how many of the newest uploads to keep, beside milestones
  on_commit: [] # a program and its arguments, called with the folder of each shared checkpoint, which is kept meanwhile
  on_commit_timeout: 1h # a call that takes longer is killed

launcher: # where the run's jobs start, and what they ask for
  kind: local # the scheduler; set by launcher=local|slurm|kubernetes|manual
  nodes: 1 # nodes that train; with launcher=local, agents on this machine that act as nodes
  spares: 0 # extra nodes in the job, which wait to replace a failed node
  min_nodes: null # with no spare left, continue on as few nodes as this; null: start a new job instead
  exclusions: null # the file of excluded nodes; null: ~/.local/state/keepstep/exclusions.json, or a local run's own
  procs_per_node: null # workers on a node; null: one per GPU, or without GPUs the fewest that the layout needs
  share_gpus: false # for tests with launcher=local: let workers outnumber the GPUs, and share them
  interface: null # network interface for agents, gloo and NCCL; null: that of the host name
  env: {} # environment variables for the workers: launcher.env.NCCL_DEBUG=INFO
  image: null # for Kubernetes: the pods' image, which has Python and keepstep's dependencies
  namespace: null # for Kubernetes: the Job's namespace; null: that of the kubeconfig's context
  queue: null # for Kubernetes: the Kueue queue that admits the Job; null: none
  pod: {} # for Kubernetes: merged into the pod template, for volumes, tolerations, secrets and devices
  # The keys below are for SLURM. Kubernetes has lead_time, gpus_per_node, cpus_per_node, mem, python and dry_run too.
  # null leaves an option to the site's default.
  partition: null # the partition to submit to (--partition)
  account: null # the account to charge (--account)
  qos: null # the quality of service (--qos)
  constraint: null # features that the nodes must have (--constraint)
  time: 4h # the job's time limit: 90m, 2d or '12:00:00'
  lead_time: auto # start the last save this long before the time limit, or a pod's grace period, as in 5m; auto: from the measured save time
  gpus_per_node: null # GPUs on a node, as in 8 or h100:8 (--gpus-per-node)
  cpus_per_node: null # cores on a node; null: on SLURM 4 per GPU, or 1 per worker
  mem: null # host memory on a node: 500G, or 0 for all of it
  mail_user: null # the address that SLURM mails (--mail-user)
  mail_type: null # the events that it mails (--mail-type); null: END,FAIL if mail_user is set
  setup: [] # shell lines to run before srun: ['module load cuda']
  sbatch: {} # any other sbatch option: launcher.sbatch.exclusive=true
  srun: {} # any other srun option: launcher.srun.container-image=/images/torch.sqsh
  python: null # the interpreter on the nodes; null: the one that submits, or on Kubernetes python3
  replenish: true # replace each node that leaves, by a job of one node that joins the run
  dry_run: false # print the sbatch script or the manifest, and submit nothing

recovery: # how failures are detected, and what follows them
  max_restarts: 10 # the run fails after this many restarts in a row with no new step
  hang_timeout: auto # a step that takes this long (5m) has hung; auto: 10 times the slowest recent step, at least 30s
  # For your own script, hang_timeout is how long all ranks may print nothing, and auto sets no limit.
  node_timeout: auto # a node that is silent this long (90s, 5m) is lost; auto: 10s, plus 1s for each 100 nodes
  exclude_for: 1d # how long a node that caused a failure stays excluded (12h, 1d)
  slow_factor: 1.3 # a node is slow if it computes this many times longer than the median of the others
  slow_after: 3m # how long a node must stay slow before that is acted on (90s, 3m)
  spike: 1.0 # replay a step whose loss is this far above the highest of the last 50 steps; 0 (a script's default): never
  skip_spikes: false # skip the batch of a spike that recurs, which changes the result
  max_skipped_batches: 10 # the most batches to skip; the run fails rather than skip more. A script's default is 0.
  on_divergence: stop # stop or continue, when the steps that a resume takes again differ from their record
  replay_share: null # share of the steps that another node computes again, to compare; null: 0.0025 if kernels are deterministic
  on_event: [] # a program and its arguments, called with each event as JSON on standard input

script: # for your own script, as in `keepstep run -- train.py ARGS`
  attach: auto # auto: attach a Trainer of transformers or Lightning that the script starts; never: only if the script asks
  progress_after: 10m # running for this long counts as progress, and renews recovery.max_restarts
  stop_timeout: 5m # how long the script may take to save and exit after SIGTERM
  max_code_size: 64M # the most that its project's source and config files may take, since they are frozen with the run
  preload: true # import well-known libraries, such as transformers and Lightning, once for all restarts, if the project imports them
  overlap_copy: false # on a GPU, copy a snapshot during the next forward and backward pass, which must not write to weights
  resume_args: [] # arguments that are added when a script that is not attached starts again: [--resume,latest]
  may_overwrite: false # let a restarted script that has loaded none of its checkpoints overwrite them

monitor: # MFU, profiling and Prometheus
  peak_tflops: null # a device's dense BF16 peak, in TFLOP/s, for MFU; null: by the GPU's name, or unknown
  profile_steps: [] # steps to trace with torch's profiler, into the run's traces/
  profile_ranks: [0] # the ranks that write those traces
  prometheus_file: null # a *.prom file for node_exporter, rewritten every 10s; null: none

wandb: # Weights & Biases
  mode: offline # online uploads as the run goes; offline (or disabled) leaves that to `keepstep sync`
  project: keepstep # the W&B project
  entity: null # the W&B team or user; null: the API key's default
  name: null # the run's name in W&B; null: the run folder's name

hardware: # set by hardware=NAME, for `keepstep plan` and the warning that a run will not fit. Rates are per GPU.
  name: null # the GPU model; null: guessed from the GPU that the launcher names or finds, or else h100
  source: null # where the figures come from
  unsure: {} # marks each key whose figure is only announced, or assumed
  gpus_per_node: 8 # GPUs on a node, unless the launcher's keys give the number
  host_gib: 2048 # host memory on a node, in GiB, unless launcher.mem is set
  memory_gib: null # memory of one GPU, in GiB
  memory_tb_s: null # GPU memory bandwidth, in TB/s
  bf16_tflops: null # the data sheet's dense BF16 peak, in TFLOP/s
  fp8_tflops: null # the data sheet's dense FP8 peak, in TFLOP/s; null: no FP8
  fp4_tflops: null # the data sheet's dense FP4 peak, in TFLOP/s; null: neither NVFP4 nor MXFP8
  matmul_tflops: null # the best measured BF16 matmul, in TFLOP/s; null: 0.8 of bf16_tflops
  matmul_fp8_tflops: null # the best measured FP8 matmul, in TFLOP/s; null: 0.7 of fp8_tflops
  attention_tflops: null # measured attention, forward and backward, in TFLOP/s; null: 0.42 of matmul_tflops
  link_gb_s: null # bandwidth between GPUs in a node, in GB/s each way
  network_gbit_s: null # bandwidth between nodes, in Gbit/s
  watts: null # a GPU's power at full load, in W; null: unknown
  node_price: null # a node's price, with its share of network and storage, in any currency; null: unknown
  node_rent_per_month: null # a node's monthly rent, in the same currency; null: unknown

plan: # what `keepstep plan` is asked, and what it assumes
  tokens: null # tokens to train on; null: train.tokens or train.steps, or 20 for each parameter (1e8 if pretrained)
  days: null # a deadline in days, to size the cluster for; null: estimate the nodes and layout as configured
  max_nodes: 16384 # the most nodes to use to meet the deadline
  measured_run: null # a run folder from this hardware, whose measured speed corrects the estimate
  reserve: 0.1 # share of a GPU's memory that is left to CUDA, NCCL and the allocator's cache
  logit_bytes: 0 # bytes held for each logit: 14 for torch's plain loss, 4 compiled; 0: keepstep's chunked loss
  matmul_efficiency: 0.75 # share of hardware.matmul_tflops that a training step's matmuls sustain
  memory_efficiency: 0.8 # share of the memory's bandwidth that the other kernels reach
  fabric_efficiency: 0.8 # share of a link's rate that collectives reach
  hop_microseconds: 5 # latency of each hop of a ring collective, in microseconds
  host_gb_s: 20 # bandwidth from a GPU to host memory, in GB/s
  peer_gb_s: 2 # from a node's memory to another's, over TCP, in GB/s
  disk_gb_s: 2 # writes to a node's disk, in GB/s
  disk_tb: 8 # size of a node's disk, in TB
  storage_gb_s: 20 # writes to shared storage from all nodes, in GB/s
  gpu_days_per_failure: 2112 # Llama 3 had 419 failures in 54 days on 16,384 GPUs (arXiv 2407.21783, table 5)
  node_share: 0.77 # share of failures that take a node out: 321 of Llama 3's 419
  job_share: 0.08 # share that end the job and its upper tiers (35: switches, cables). The rest restart in place.
  restart_seconds: 60 # seconds from detecting a failure to training again
  startup_seconds: 180 # seconds from a job's start to its first step
  queue_seconds: 300 # seconds that each job waits in the queue
  spare_cover: 0.99 # probability that a job's spares cover all of its node failures
  power_overhead: 2 # total power as a multiple of the GPUs' power, for hosts, network and cooling
  price_per_kwh: 0.1 # price of a kWh of electricity, in the currency of hardware.node_price
  life_years: 4 # years over which an owned node is written off
  upkeep_per_year: 0.1 # yearly cost of space, support and staff, as a share of a node's price
  utilisation: 0.7 # share of its life in which an owned node is busy

hydra:
  output_subdir: null
  run:
    dir: .
  sweep: # Hydra writes its own files here; launch/config/compose.py names a temporary folder
    dir: ${oc.env:KEEPSTEP_HYDRA_DIR,.}
    subdir: .
  job:
    name: keepstep
    chdir: false
  help:
    app_name: keepstep run
    template: See `keepstep run --help`. # launch/cli/config_help.py prints the help, before Hydra starts
