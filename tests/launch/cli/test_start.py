"""What `run` and `resume` accept and refuse, up to the point where a job would start."""

import shlex
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig, LlamaConfig

from keepstep.launch import cli
from keepstep.launch.config import schema
from keepstep.launch.drill import trainer as drill
from keepstep.launch.records import configs
from keepstep.launch.setup import identity
from keepstep.launch.submit import compose
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, Resolved, synonyms
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.setup import layouts, resolve
from tests.harness import REPO, SMALL, TEXT, keepstep
from tests.models import QWEN3_30B

MANUAL = (*SMALL, "launcher=manual")  # sets the run up, and starts nothing


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        returned, printed = cli.dispatch(list(map(str, args))), "".join(capsys.readouterr())
        assert returned == code, printed
        return printed

    return run


def test_the_yaml_has_every_key_at_its_default():
    ((config, _),) = compose.compose([])
    assert config == Config(resolved=Resolved(precision_is_named=False))
    written = yaml.safe_load((REPO / "conf/config.yaml").read_text())
    for group, keys in asdict(config).items():
        assert group == "resolved" or written[group].keys() == keys.keys()
    groups = [next(iter(entry)) for entry in yaml.safe_load((REPO / "conf/given.yaml").read_text())["defaults"]]
    assert groups == [next(iter(entry)) for entry in written["defaults"][1:-2]]
    assert {"model.dim", "optim.lr", "launcher.nodes"} <= compose.given_keys(["+recipe=llama3-8b-fp8"])


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("+train.stepz=1", "Did you mean train.steps?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("model=llama3-8", "Did you mean llama3-8b?"),
        ("model.n_heads=5", "model.n_heads=5 does not divide model.dim=32"),
        ("model.n_kv_heads=3", "Try model.n_kv_heads=2"),
        ("train.micro_batch=5", "does not divide train.global_batch=12"),
        ("launcher.procs_per_node=5", "Try train.global_batch=15"),
        ("train.steps=1.5", "whole number"),
        ("train.steps=0", "train.steps is 0"),
        ("train.tokens=1e5", "only one of"),
        ("optim.lr=fast", "must be a number"),
        ("launcher.time=90", "needs a unit"),
        ("checkpoint.shared.every=often", "auto or never"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("data.path=empty.txt", "is empty"),
        ("data.path=short.txt", "too short"),
        ("data.val_path=short.txt", "too short"),
        ("data.path=broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        ("data.path=~/é", "quote it"),
        ("model.vocab_size=100", "too small"),
        ("run.init_from=mistyped", "not a good checkpoint"),
        ("run.dir=.", "neither empty nor a run"),
        ("launcher=slurm", "no SLURM"),
        ("model.dim=1048576 model.n_layers=1000", "a checkpoint takes"),
        ("launcher.time=2m launcher.lead_time=2m", "over half of launcher.time"),
        ("launcher.min_nodes=2", "more than launcher.nodes"),
        ("launcher.sbatch.gres=gpu:8", "would leave GPUs idle"),
        ("launcher.exclusions=broken.jsonl", "not a list of exclusions"),
        ("optim.lr=1,2", "--multirun"),
        ("parallel.tp=4 model.ffn_dim=44", "does not divide model.n_kv_heads=2. Try parallel.tp=2"),
        ("parallel.tp=3 model.ffn_dim=44", "does not divide model.n_heads=4. Try parallel.tp=2"),
        ("parallel.tp=2", "does not divide model.ffn_dim=41. Try parallel.tp=1"),
        ("parallel.tp=2 model.ffn_dim=44 launcher.nodes=2 launcher.procs_per_node=1", "stays inside a node"),
        ("parallel=zero3 parallel.pp=2", "Try parallel=fsdp"),
        ("parallel.pp=2 launcher.procs_per_node=3", "does not divide the 3 ranks. Try parallel.pp=1"),
        ("parallel.pp=3", "cannot fill 3 pipeline stages"),
        ("parallel.pp=2 parallel.schedule=interleaved", "Try parallel.schedule=1f1b"),
        ("parallel.pp=2 train.micro_batch=12", "takes at least 2. Try train.global_batch=24"),
        ("parallel=hsdp parallel.shards=4 launcher.procs_per_node=6", "Try parallel.shards=3"),
        ("parallel.offload_optimizer=true", "Only parallel=zero3"),
        ("precision=fp8 precision.min_width=64", "would change no layer"),
        ("precision=fp8 train.device=auto launcher=manual launcher.gpus_per_node=a100:1", "a100 has no FP8"),
        ("model.family=gpt2", "no grouped heads"),
        ("model.family=gpt2 model.n_kv_heads=4 model.max_positions=8", "Try data.seq_len=8"),
        ("adapter=lora", "model=pretrained model.source="),
        ("adapter.rank=4", "need adapter=lora"),
        ("model.source=.", "goes with model=pretrained"),
        ("data.weights=[1,2]", "2 weights for 1 paths"),
        ("data.columns.txt=a", "must be text or messages"),
        ("data.weights=[0]", "no weight above 0"),
        ("data.stages=[{weights:[1]}]", "needs `at`"),
        ("data.stages=[{at:5,weight:[1]}]", "Did you mean data.stages.weights?"),
        ("data.stages=[{at:5}]", "needs `weights`, `path` or both"),
        ("data.stages=[{at:5,weights:[1,2]}]", "Stage 1 of data.stages has 2 weights for 1 paths"),
        ("data.stages=[{at:5,weights:[1]},{at:5,weights:[1]}]", "a higher `at`"),
        ("data.stages=[{at:5,path:short.txt}]", "short.txt is too short"),
        ("train.batch_ramp=[{batch:24,until:9}]", "falls from a batch of 24 to 12"),
        ("train.batch_ramp=[{batch:2,until:9},{batch:4,until:9}]", "a higher `until`"),
        ("train.batch_ramp=[{batch:2,until:9,increment:1}] train.global_batch=1e9", "Raise its `increment`"),
        ("eval.sets.x=short.txt", "eval.sets.x="),
        ("eval.prompts=[this-prompt-fills-a-sequence]", "room for a reply"),
        ("checkpoint.shared.keep_best=val_loss/x", "It has val_loss."),
        ("optim.learning_rate=1", "Did you mean optim.lr?"),
        ("train.max_steps=1", "Did you mean train.steps?"),
        ("+lora_r=1", "Did you mean adapter.rank?"),
        ("train.gradient_accumulation_steps=2", "It follows from train.global_batch"),
        ("optim.nesterov=true", "Unknown key optim.nesterov. `keepstep run --help"),
        ("data.shuffle=true", "Unknown key data.shuffle. `keepstep run --help"),
        ("eval.target_loss=1 data.val_fraction=0", "needs held-out data"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_leaves_no_run(call, monkeypatch, overrides, said):
    monkeypatch.setenv("PATH", "")
    for name, text in (("empty.txt", " \n"), ("short.txt", "hello"), ("broken.jsonl", '{"text": "a"}\n{"text": \n')):
        Path(name).write_text(text)
    assert said in call("run", *SMALL, *overrides.split(), code=2)
    assert not Path("runs").exists()


def test_each_name_of_another_trainer_leads_to_a_key_of_ours():
    assert synonyms._NAMES.keys() <= schema.flatten(asdict(Config())).keys()


def test_the_folder_follows_the_result_and_not_the_layout(call):
    call("run", *MANUAL)
    call("run", *MANUAL, "parallel=fsdp", "launcher.nodes=2", "checkpoint.shared.every=5m", "eval.every=3")
    assert len(list(Path("runs").iterdir())) == 1
    call("run", *MANUAL, "optim.lr=2e-3")
    assert len(list(Path("runs").iterdir())) == 2
    assert identity.folder_of(Config(), None) == Path("runs/tiny-1349cde1")  # fixed for all releases
    assert call("status", "runs").count("queued") == 2


def test_a_table_of_scripts_and_built_in_runs_shows_what_differs_within_each_kind(call):
    for name in ("first", "second"):
        Path(f"{name}.py").touch()
        call("run", "launcher=manual", f"run.dir=runs/{name}", "--", f"{name}.py")
    for rate in (0.001, 0.002):
        call("run", *MANUAL, f"optim.lr={rate}", f"run.dir=runs/{rate}")
    table = call("status", "runs")
    assert all(text in table for text in ("first.py", "second.py", "optim.lr")) and "model.dim" not in table


def test_the_config_is_frozen_with_absolute_paths(call):
    shutil.copy(TEXT, "mine.txt")
    call("run", *MANUAL, "data.path=mine.txt", "run.dir=r", "train.steps=null", "train.tokens=1e3")
    config = configs.read(RunFolder("r"))
    assert (config.data.path, config.run.dir) == (str(Path.cwd() / "mine.txt"), str(Path.cwd() / "r"))
    assert config.steps == 6
    assert Path("r/secret").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("change", ["optim.lr=0.5", "train.steps=99", "run.seed=7"])
def test_a_change_of_the_result_is_refused_by_run_and_recorded_by_resume(call, change):
    key, value = change.split("=")
    call("run", *MANUAL, "run.dir=r")
    assert f"{key}: " in call("run", *MANUAL, "run.dir=r", change, code=2)
    assert f"-> {value}" in call("resume", "r", change)
    assert key in Path("r/events.jsonl").read_text()
    assert configs.read(RunFolder("r")).model.dim == 32


def test_the_model_never_changes(call):
    call("run", *MANUAL, "run.dir=r")
    assert "A recipe starts a run" in call("resume", "r", "+recipe=mlperf-gpt3", code=2)
    assert "model.dim: 32 -> 64" in call("resume", "r", "model.dim=64", code=2)


def test_resume_keeps_the_keys_that_follow_their_group(call):
    call("run", *MANUAL, "run.dir=r")
    script = call("resume", "r", "launcher=slurm", "launcher.nodes=2", "launcher.dry_run=true")
    assert "--nodes=2" in script and configs.read(RunFolder("r")).launcher.kind == "manual"


def test_completion_knows_the_subcommand(call, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "keepstep run model=llama2-7")
    assert call("-sc", "query=bash").split() == ["model=llama2-70b", "model=llama2-7b"]


@pytest.mark.slow
def test_a_branch_needs_its_parents_tokenizer(call, undisturbed):
    shutil.copytree(undisturbed().folder.tokenizer, "other")
    Path("other/tokenizer.json").write_text(Path("other/tokenizer.json").read_text().replace("<0x00>", "nul"))
    branch = "run", *MANUAL, f"run.init_from={undisturbed().path}"
    assert "Set data.tokenizer=bytes" in keepstep(*branch, "data.tokenizer=other", code=2)
    assert "model.dim=32" in call(*branch, "model.dim=64", code=2)


def test_a_damaged_record_is_named(call):
    call("run", *MANUAL, "run.dir=r")
    Path("r/state.json").touch()
    assert "state.json is damaged" in call("status", "r", code=2)


def test_edited_data_is_noticed(call):
    shutil.copy(TEXT, "mine.txt")
    call("run", *MANUAL, "data.path=mine.txt", "run.dir=r")
    Path("mine.txt").write_text(TEXT.read_text().upper())
    assert "data (contents" in call("run", *MANUAL, "data.path=mine.txt", "run.dir=r", code=2)
    assert "Changed on record" in call("resume", "r", "data.path=mine.txt")


def test_a_sweep_names_its_folders_and_is_checked_as_a_whole(call):
    call("run", "--multirun", *MANUAL, "run.dir=s", "model.n_heads=2,5", code=2)
    assert not Path("s").exists()
    call("run", "--multirun", *MANUAL, "run.dir=s", "optim.lr=0.1,0.2")
    assert sorted(path.name for path in Path.cwd().glob("s/*")) == ["optim.lr=0.1", "optim.lr=0.2"]
    assert [path.name for path in Path.cwd().iterdir()] == ["s"]


def test_a_run_of_a_newer_format_is_refused(call):
    call("run", *MANUAL, "run.dir=r")
    Path("r/run.json").write_text('{"format": 99, "id": "x"}')
    assert "Upgrade keepstep" in call("resume", "r", code=2)


def test_a_dry_run_prints_the_script_and_writes_nothing(call):
    text = "a b; $(touch pwned) `id`"
    options = {
        "account": "lab",
        "qos": "high",
        "constraint": "'h100&ib'",
        "gpus_per_node": "h100:8",
        "mem": "1G",
        "time": "'12:00:00'",
        "mail_user": "me@example.org",
        "env.NOTE": f"'{text}'",
        "setup": "['module load cuda']",
        "sbatch.exclusive": "true",
        "sbatch.comment": f"'{text}'",
        "srun.container-image": "/images/a.sqsh",
        "dry_run": "true",
    }
    overrides = [f"launcher.{key}={value}" for key, value in options.items()]
    script = call("run", *SMALL, "train.global_batch=16", "launcher=slurm", f"run.dir='{text}'", *overrides)
    words = {word for line in script.splitlines() for word in shlex.split(line)}
    assert words >= {"--account=lab", "--qos=high", "--constraint=h100&ib", "--gpus-per-node=h100:8", "--mem=1024M"}
    assert words >= {"--time=720", "--mail-user=me@example.org", "--exclusive", "--container-image=/images/a.sqsh"}
    assert words >= {f"--comment={text}", f"NOTE={text}", str(Path.cwd() / text), "module"}
    subprocess.run(["bash", "-c", "srun() { :; }; module() { :; }\n" + script[script.index("#!") :]], check=True)
    assert not list(Path.cwd().iterdir())


def test_hydras_flags_work_beside_a_users_own_modules(tmp_path):
    (tmp_path / "trainer.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/wide.yaml").write_text("dim: 4096")
    (tmp_path / "mine/model/tiny.yaml").write_text("dim: 1")
    printed = keepstep("run", "--config-dir", "mine", "model=wide", "--cfg", "job", cwd=tmp_path)
    assert "dim: 4096" in printed and "tiny.yaml is ignored" in printed
    assert "llama3-405b" in keepstep("run", "--help")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (REPO / "conf/recipe").glob("*.yaml")))
def test_a_recipe_is_whole_but_for_its_data_and_says_whether_it_has_run(call, recipe):
    args = [f"+recipe={recipe}", "launcher.dry_run=true"]
    if "lora" in recipe:  # the hub's own is gated
        LlamaConfig(hidden_size=8192, num_attention_heads=64, num_key_value_heads=8).save_pretrained("base")
        args.append("model.source=base")
    if "qwen3" in recipe:
        AutoConfig.for_model(**QWEN3_30B).save_pretrained("base")
        args += ["model.source=base", "data.tokenizer=bytes"]
    assert "YOUR_DATA does not exist" in call("data", "prepare", *args, code=2)
    config = resolve.without_data(compose.compose(args)[0][0])
    assert layouts.uneven_batch(config) is None and config.launcher.gpus == 8
    assert "RUN at this size" in (REPO / f"conf/recipe/{recipe}.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "degrees"),
    [
        ("+recipe=llama3-405b-3d", (2, 1, 2, 2)),
        ("parallel=hsdp parallel.shards=4 launcher.procs_per_node=8", (1, 2, 2, 1)),
        ("parallel.pp=2", (2, 1, 1, 1)),
    ],
)
def test_a_shrunk_drill_keeps_each_dimension_of_the_layout(overrides, degrees):
    config = resolve.without_data(drill._shrunk(compose.compose(overrides.split())[0][0]))
    assert ParallelDims.of(config) == ParallelDims(*degrees)


def test_a_newcomers_slips_are_named(call):
    assert "KEY=VALUE" in call("run", "--dry-run", code=2)
    assert "is not a folder" in call("run", *MANUAL, "data.tokenizer=./missing", code=2)
    assert "not a sweep" in call("check", "-m", "run.seed=1,2", code=2)
    assert "needs launcher=local" in call("check", "launcher=manual", code=2)
    assert "only for `keepstep run`" in call("check", "launcher=slurm", "launcher.dry_run=true", code=2)
    hints = "data.tokenizer=bytes uses 257", "times the data"
    printed = call("run", *MANUAL, "model.vocab_size=2000", "train.steps=null", "train.tokens=1e9")
    assert all(hint in printed for hint in hints)
    printed = call("run", *MANUAL, "model.vocab_size=320", "train.steps=null", "train.tokens=1000")
    assert not any(hint in printed for hint in hints)
