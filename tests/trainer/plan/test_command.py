import json

import pytest

from keepstep.launch import cli
from tests.harness import TEXT, keepstep
from tests.models import QWEN3_30B

BIG = "model=llama3-70b hardware=h100 plan.tokens=1e12"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(line, code=0):
        assert cli.dispatch(line.split()) == code
        return "".join(capsys.readouterr())

    return call


@pytest.fixture
def plan(run):
    return lambda overrides: json.loads(run(f"plan {overrides} --json"))


def test_70b_neither_fits_on_a_node_nor_ends_in_weeks(plan, run):
    found = plan(f"{BIG} parallel=fsdp")
    assert not found["fits"] and found["gpus"] == 8 and found["days"] > 600
    state = sum(found["memory"][key] for key in ("weights", "gradients", "optimizer"))
    assert 8 * state * 2**30 / found["parameters"] == pytest.approx(16, rel=1e-4) == found["state_bytes_per_parameter"]
    assert "The state alone" in run(f"plan {BIG}") and plan(" ".join(found["runners_up"][0]["overrides"]))["fits"]


@pytest.mark.parametrize(
    "more", ["", "precision=fp8 train.global_batch=2048 parallel.tp=4", "parallel=zero3", "parallel.pp=4"]
)
def test_a_deadline_gives_the_fewest_nodes_and_overrides_that_mean_the_same(plan, run, more):
    found = plan(f"{BIG} plan.days=21 {more}")
    assert found["fits"] and 15 < found["days"] <= 21 and found["spares"] and found["gpus"] == 8 * found["nodes"]
    assert set(more.split()) <= set(found["overrides"]) and all(
        p["nodes"] >= found["nodes"] for p in found["runners_up"]
    )
    overrides = " ".join(found["overrides"])
    again = plan(overrides)
    assert [again[key] for key in ("layout", "days", "memory_gib")] == [
        found[key] for key in ("layout", "days", "memory_gib")
    ]
    script = run(f"run {overrides} launcher.dry_run=true data.path=SOME")
    assert f"--nodes={found['nodes'] + found['spares']}" in script and "not fit" not in script


def test_an_impossible_deadline_says_why_and_what_would_do(plan):
    found = plan(f"{BIG} plan.days=0.1")
    assert not found["fits"] and "keeps no more GPUs busy" in found["problems"][0]
    assert plan(f"{BIG} plan.days={found['days'] * 1.01}")["fits"]
    capped = plan(f"{BIG} plan.days=21 plan.max_nodes=50")
    assert capped["nodes"] == 50 and "plan.max_nodes=50 allows" in capped["problems"][0]
    assert (
        "each host needs"
        in plan(f"{BIG} parallel=zero3 parallel.offload_optimizer=true launcher.mem=500G")["problems"][0]
    )
    assert "No layout does" in plan(f"{BIG} plan.days=21 hardware.memory_gib=0.1")["problems"][0]


def test_run_warns_of_what_will_not_fit_and_names_what_would(run):
    line = "run model=llama3-8b precision=bf16 launcher=slurm launcher.gpus_per_node=a100:8 launcher.dry_run=true"
    line += " data.path=SOME"
    warning = next(text for text in run(line).splitlines() if "not fit" in text)
    assert "each a100" in warning and "not fit" not in run(f"{line} {warning.partition('This would: ')[2]}")


def test_adapters_and_recomputing_take_less_memory(plan):
    line = "model=llama2-70b parallel=fsdp train.global_batch=8"
    sizes = [
        plan(f"{line} {more}")["memory_gib"]
        for more in (
            "",
            "adapter=lora",
            "adapter=qlora",
            "adapter=qlora train.recompute=selective",
            "adapter=qlora train.recompute=full",
        )
    ]
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1] < 24


def test_a_slow_fabric_is_warned_of(plan):
    line = "model=llama3-8b parallel=fsdp launcher.nodes=4"
    assert not plan(line)["warnings"]
    slow = plan(f"{line} hardware.network_gbit_s=5")
    assert slow["limited_by"] == "between_nodes" and "network_gbit_s" in slow["warnings"][0]


def test_owning_costs_as_much_as_renting_at_the_break_even_point(plan):
    share = plan(BIG)["cost"]["break_even_utilisation"]
    cost = plan(f"{BIG} plan.utilisation={share}")["cost"]
    assert cost["owned"] == pytest.approx(cost["rented"])


@pytest.mark.slow
def test_hardware_is_compared_and_a_user_can_add_some(run, tmp_path):
    (tmp_path / "mine/hardware").mkdir(parents=True)
    figures = "memory_gib: 24\nmemory_tb_s: 1\nbf16_tflops: 165\nfp8_tflops: 330\nlink_gb_s: 25\nnetwork_gbit_s: 10"
    (tmp_path / "mine/hardware/desk.yaml").write_text(figures)
    alone = run("plan model=llama3-1b --config-dir mine hardware=desk")
    assert "h100" not in alone and "keepstep run --config-dir=mine model=llama3-1b hardware=desk" in alone
    table = run("plan --config-dir mine model=llama3-1b precision=fp8 hardware=a100,h200,b200,b300,mi300x,rubin,desk")
    assert (
        table.count("micro-batch") == 6 and "a100 has no FP8" in table and "announced" in table and "unknown" in table
    )


@pytest.mark.slow
def test_what_a_check_measures_takes_the_place_of_the_data_sheet(plan):
    measured = (
        keepstep("check", "launcher.nodes=2", "train.device=cpu").partition("`keepstep plan`: ")[2].splitlines()[0]
    )
    assert len(measured.split()) == 4 and plan(f"{BIG} {measured}")["days"] > 100 * plan(BIG)["days"]


def test_a_measured_run_corrects_the_speed(plan, undisturbed):
    ran = undisturbed()
    found = plan(f"{' '.join(ran.args)} model.vocab_size=257 launcher.procs_per_node=3 plan.measured_run={ran.path}")
    speeds = sorted(row["tokens_per_s"] for row in ran.rows()[1:])
    assert 3 * found["tokens_per_s_per_gpu"] == pytest.approx(speeds[len(speeds) // 2])


def test_a_measured_run_is_modelled_with_the_kernels_of_the_plans_hardware(plan, run, tmp_path):
    same = "precision=mxfp8 model.dim=1024 model.vocab_size=257 train.device=cpu launcher.procs_per_node=1"
    run(f"run {same} data.path={TEXT} data.seq_len=16 launcher=manual run.dir=measured")
    rows = [json.dumps({"step": step, "attempt": 1, "seconds": 2.0}) + "\n" for step in range(1, 6)]
    (tmp_path / "measured/metrics.jsonl").write_text("".join(rows))
    found = plan(f"{same} data.seq_len=16 hardware=b200 plan.measured_run=measured")
    assert sum(found["step_seconds"].values()) == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("plan.days=0", "plan.days is 0"),
        ("hardware=h10", "h100"),
        ("parallel.tp=3", "does not divide"),
        ("plan.job_share=0.9", "must not pass 1"),
    ],
)
def test_bad_input_is_refused(run, override, said):
    assert said in run(f"plan {override}", code=2)


@pytest.fixture(autouse=True)
def _data(tmp_path):
    """Enough for a step of thousands of long sequences."""
    (tmp_path / "SOME").write_bytes(TEXT.read_bytes() * 3000)


def test_the_block_scaled_formats_are_faster_where_the_gpu_has_them_and_else_said_to_be_emulated(plan):
    def speed(hardware, precision):
        found = plan(f"model=llama3-8b parallel=fsdp hardware={hardware} precision={precision}")
        assert found["precision"] == precision
        return found["tokens_per_s_per_gpu"], any("only emulated" in warning for warning in found["warnings"])

    (bf16, _), mxfp8, nvfp4 = (speed("b200", kind) for kind in ("bf16", "mxfp8", "nvfp4"))
    assert bf16 < mxfp8[0] < nvfp4[0] < 2 * bf16 and not (mxfp8[1] or nvfp4[1])
    emulated, is_said = speed("h100", "nvfp4")
    assert emulated < speed("h100", "bf16")[0] and is_said
    assert "only emulated" in plan("model=llama3-70b hardware=a100 precision=mxfp8")["warnings"][0]  # it does not fit


def test_no_plan_gives_a_block_scaled_format_the_tensor_parallelism_that_it_refuses(plan):
    found = plan("model=llama3-70b hardware=b200 precision=nvfp4 plan.tokens=1e12 plan.days=21")
    keys = [key for each in (found, *found["runners_up"]) for key in each["overrides"]]
    assert found["fits"] and {key for key in keys if key.startswith("parallel.tp")} <= {"parallel.tp=1"}


@pytest.mark.models
@pytest.mark.slow
def test_a_mixture_holds_all_its_experts_and_computes_with_those_that_a_token_uses(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B | {"num_hidden_layers": 4}))
    model = f"model=transformers model.init=random model.source={tmp_path} launcher.nodes=2 train.global_batch=16"
    whole, divided = plan(model), plan(f"{model} parallel.ep=8")
    expert = 4 * 3 * 2048 * 768  # over all layers
    assert whole["parameters"] - whole["active_parameters"] == 120 * expert
    saved = (whole["memory"]["weights"] - divided["memory"]["weights"]) * 2**30
    assert saved == pytest.approx(4 * 112 * expert) and "parallel.ep=8" in divided["overrides"]
    used = whole["active_parameters"] - 151936 * 2048  # the embedding is no matmul
    flops = whole["mfu"] * 989e12 / whole["tokens_per_s_per_gpu"]
    assert flops == pytest.approx(6 * used + 12 * 4 * 4096 * whole["seq_len"], rel=1e-3)
