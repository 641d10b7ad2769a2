import json
import os

import pytest
import torch
import torch.distributed as dist

from broadloom import ops
from broadloom.cli.doctor import doctor
from broadloom.doctor import examination, kernels, links, machine
from broadloom.errors import RankError
from tests.ranks import run_ranks

CPU, TINY = torch.device("cpu"), kernels.Sizes(64, 32, 32, 2, 1, 16, 50)


def test_a_wrong_kernel_and_one_that_fails_are_named_and_the_others_pass(monkeypatch):
    def swiglu(gate_up, *curve, right=ops.swiglu):
        result = right(gate_up, *curve)  # the values stay right, and only SiLU's gradient is a tenth too large
        return result + 0.1 * (result - result.detach()) * (gate_up.dtype == torch.bfloat16 and not curve)

    def embed(tokens, table, anchor, right=ops.embed):
        if anchor.dtype == torch.bfloat16:
            raise RuntimeError("out of shared memory")
        return right(tokens, table, anchor)

    monkeypatch.setattr(ops, "swiglu", swiglu)
    monkeypatch.setattr(ops, "embed", embed)
    monkeypatch.setattr(kernels, "has_float8", lambda device: True)
    problems = {verdict.name: verdict.problem for verdict in kernels.check_kernels(CPU, TINY) if verdict.problem}
    assert problems.keys() == {"SwiGLU", "embedding"}
    assert "differs from its reference by 10" in problems["SwiGLU"] and "out of shared memory" in problems["embedding"]


@pytest.mark.gpu
def test_every_kernel_passes_on_this_card():
    assert [verdict for verdict in kernels.check_kernels(torch.device("cuda", 0)) if verdict.problem] == []


def examine_with_a_slow_rank():
    rank = dist.get_rank()
    os.environ["GROUP_RANK"] = str(rank // 2)
    machine.SECONDS, links._TIMES, links._elements = 0.001, 1, lambda device: 1024
    if rank == 2:
        torch.mm = lambda *operands, out, mm=torch.mm: [mm(*operands, out=out) for _ in range(15)]
    return examination.examine(None)


@pytest.mark.slow
def test_a_slowed_rank_is_named_with_its_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    findings, *others = run_ranks(examine_with_a_slow_rank, 3)
    assert others == [None, None]
    assert any(
        line.startswith("Rank 2 on node 1 (") and "slow in matrix products" in line for line in findings.problems
    )
    links_of = [sorted(rank.rates.keys() - {"matmul_tflops", "memory_gbs"}) for rank in findings.ranks]
    assert links_of == [["network_gbs", "node_link_gbs"], ["node_link_gbs"], ["network_gbs"]]
    assert findings.job.keys() == {"disk_gbs", "latency_us", "all_gather_gbs", "reduce_scatter_gbs"}


@pytest.mark.parametrize("nodes", [2, 3, 4, 5])
def test_each_node_swaps_with_both_its_neighbours_and_one_at_a_time(nodes):
    rounds = links._rounds(nodes)
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)
    ring = {frozenset({node, (node + 1) % nodes}) for node in range(nodes)}
    assert {frozenset(pair) for pairs in rounds for pair in pairs} == ring


def test_the_command_says_why_and_fails_on_a_problem(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "SECONDS", 0.001)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    doctor()
    text = capsys.readouterr().out
    assert "no, because this device isn't a GPU" in text and "Nothing is wrong" in text and not any(tmp_path.iterdir())
    monkeypatch.setattr(examination, "_check_kernels", lambda _: [kernels.Verdict("norms", None, "is off")])
    with pytest.raises(RankError, match=r"Rank 0 .* the kernel for norms is off.*BROADLOOM_KERNELS"):
        doctor(as_json=True)
    assert json.loads(capsys.readouterr().out)["usual"]["matmul_tflops"] > 0
