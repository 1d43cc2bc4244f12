"""`warpfit write`, against a local server with right, wrong, cheating and broken replies."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
import torch
from chat_server import HANG, Raw, completion, serving
from manual import ROOT
from torch import nn
from torch.nn import functional

import warpfit
from warpfit._core import runtime
from warpfit._core.reference_file import load
from warpfit._tools.check import gate
from warpfit._tools.check.cases import Failure
from warpfit._tools.cli import main
from warpfit._tools.write import examination, reply, rounds, task

pytest.importorskip("openai")

KEY = "sk-test-0123456789"
SOURCE = """
import torch
def reference(x):
    return x.abs() * 2  # A trade secret.
def get_inputs():
    return [torch.full((4096,), 0.4321)]
"""
RIGHT = """\
#pragma warpfit tune   THREADS = 32
#pragma warpfit cpu    THREADS = 1
#pragma warpfit launch grid(ceil_div(n0, 64)) block(THREADS)
__global__ void doubled(const f32* x0, f32* y0, i64 n0) {
  const i64 end = min(n0, blockIdx.x * i64{64} + 64);
  for (i64 i = blockIdx.x * 64 + threadIdx.x; i < end; i += THREADS) y0[i] = 2 * fabsf(x0[i]);
}
"""


def fenced(code):
    return f"Here it is.\n\n```cuda\n{code}```\nIt doubles."


@pytest.fixture(scope="module")
def doubling():
    return task.of_call("doubling", lambda x: x.abs() * 2, [torch.ones(4096)], {})


@pytest.fixture
def write(tmp_path, capsys):
    """Runs the command, and returns its status and all that it printed."""
    (tmp_path / "doubling.py").write_text(SOURCE)

    def run(server, *options):
        address = ["--url", server.url, "--model", "scripted"] if server else []
        folders = [str(tmp_path / "doubling.py"), "-o", str(tmp_path / "out")]
        return main(["write", *folders, *address, *options]), "".join(capsys.readouterr())

    run.rounds = lambda: json.loads((tmp_path / "out" / "journal.json").read_text())["rounds"]
    return run


@pytest.fixture
def timed_as_it_says(monkeypatch):
    """Stands for the examination: a template takes the microseconds in its comment, PyTorch 10."""

    def outcome_of(job, *_, **__):
        with open(job["template"]) as template:
            seconds = float(re.search(r"// (\S+) us", template.read())[1]) * 1e-6
        rivals = {"PyTorch": 20e-6, "generated": 10e-6}
        return {
            "failure": None,
            "speed": {"seconds": seconds, "rivals": rivals, "profile": "PROFILE"},
        }

    monkeypatch.setattr(rounds, "outcome_of", outcome_of)
    return lambda *times: [fenced(f"{RIGHT}// {each} us\n") for each in times]


class TestTask:
    @pytest.mark.parametrize(
        ("function", "shapes", "lines"),
        [
            (lambda x, b: (x + b).softmax(-1), [(6, 9), (9,)], ["x1[D1]: f32", "y0[n0, D1]"]),
            (
                nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 5)),
                [(4, 8)],
                ["x3[n1, 8]", "y0[n0, n1]"],
            ),
            (lambda x: functional.glu(torch.cat(x.chunk(2, -1), -1)), [(6, 8)], ["x0[n0, 8]"]),
            (lambda x: x + 1 if len(x.T) > 4 else x, [(6, 9)], ["x0[n0, 9]"]),
            (lambda x: x + 1 if x.shape[0] > 4 else x, [(6,)], ["require n0 > 4"]),
            (lambda x: x.sum() * x.shape[0] ** 0.5, [(6,)], ["x0[6]", "y0[]"]),
            (lambda x: (x * torch.tensor([2.0]), x.argmax(-1)), [(6, 9)], ["y1[n0]: i64"]),
        ],
        ids=["free", "a module", "the batch", "a length", "a branch", "fixed", "two results"],
    )
    def test_the_reference_computes_what_the_function_does(self, function, shapes, lines, tmp_path):
        inputs = [torch.randn(shape) for shape in shapes]
        found = task.of_call("f", function, inputs, {})
        assert [line for line in lines if line not in found.declaration] == []
        (tmp_path / "reference.py").write_text(found.reference)
        state = function.parameters() if isinstance(function, nn.Module) else ()
        torch.testing.assert_close(
            load(tmp_path / "reference.py")(*inputs, *state), function(*inputs)
        )

    @pytest.mark.parametrize(
        ("function", "reason"),
        [
            (nn.Dropout(), "draws random numbers"),
            (lambda x: x.add_(1), "changes an input"),
            (lambda x: x if x.sum() > 0 else -x, "depends on the values"),
            (lambda x: (x, "text"), "return only tensors"),
            (lambda x: x.to(torch.complex64), "cannot take a tensor of torch.complex64"),
        ],
    )
    def test_what_no_template_could_be(self, function, reason):
        with pytest.raises(warpfit.Error, match=reason):
            task.of_call("f", function, [torch.ones(50)], {})


class TestReply:
    @pytest.mark.parametrize(
        "line",
        [
            '#include "../notes.txt"',
            '#include "lib/../../notes.txt"',
            "#include </tmp/notes.txt>",
            "#include <notes.h>",
            '#inc\\\nlude "notes.txt"',
            '/* */ #include "notes.txt"',
            '#/*\n*/include "notes.txt"',
            '%:include "notes.txt"',
            '\x0c#embed "notes.txt"',
            '// note\r#include "notes.txt"',
            'const char* a = "//"; asm("exit;");',
            'as\\\nm("exit;");',
            "#define JOIN(a, b) a ## b",
            '_Pragma("warpfit tolerance 1")',
            "#pragma warpfit tolerance 1",
            '#pragma warpfit nvcc "-I/tmp"',
            "#pragma warpfit scalar gain: f32 = 1",
            "#ifndef __CUDA_ARCH__",
            "__attribute__((constructor)) void early() {}",
            "[[gnu::constructor]] void early() {}",
            "void launch() { doubled<<<1, 1>>>(0, 0, 0); }",
        ],
    )
    def test_only_plain_device_code_passes(self, line, doubling):
        with pytest.raises(reply.Refused):
            reply.template_in(fenced(f"{RIGHT}{line}\n"), doubling)

    def test_the_declaration_is_warpfits_own(self, doubling, tmp_path, device):
        extras = (
            "#include <cuda_runtime.h>\n#pragma warpfit in x0[n0]: f32 values(0, 1)\n"
            '#include "lib/reduce.cuh"\n#define TWO \\\n  2 // asm # ±\n/* a\n b */\n'
        )
        code = extras + RIGHT.replace("= 2 *", "= fminf(TWO, FLT_MAX) *")
        text = reply.template_in(
            (fenced("__global__ a draft\n") + "\n" + fenced(code)).replace("\n", "\r\n"), doubling
        )
        assert text.startswith(doubling.declaration)
        assert "values" not in text
        (path := tmp_path / "doubling.cu").write_text(text)
        assert warpfit.Template(path)(-torch.ones(3, device=device)).tolist() == [2, 2, 2]

    def test_the_guides_example_is_right(self, tmp_path, device):
        sums = task.of_call(
            "sums", lambda x: x.sum(-1), [x := torch.randn(5, 300, device=device)], {}
        )
        guide = (ROOT / "python/warpfit/_tools/write/guide.md").read_text()
        (path := tmp_path / "sums.cu").write_text(reply.template_in(guide, sums))
        torch.testing.assert_close(warpfit.Template(path)(x), x.sum(-1))


class TestExamination:
    @pytest.fixture
    def examine(self, doubling, tmp_path, monkeypatch):
        """In this process, and with few of the usual sizes."""
        if obstacle := runtime.unavailable(torch.device("cpu")):
            pytest.skip(obstacle)
        monkeypatch.setattr(gate, "_USUAL_SIZES", (5,))
        monkeypatch.setattr(gate, "_EDGE_SIZES", (1,))
        monkeypatch.setattr(examination.Examination, "_chance", random.Random(0))

        def run(code):
            (tmp_path / "doubling.cu").write_text(reply.template_in(fenced(code), doubling))
            (tmp_path / "reference.py").write_text(doubling.reference)
            job = {"template": tmp_path / "doubling.cu", "reference": tmp_path / "reference.py"}
            job |= {"settings": doubling.sizes, "device": "cpu", "cache": tmp_path / "cache"}
            with torch.no_grad():
                examination.Examination(job, lambda **event: run.events.update(event)).run()

        run.events = {}
        return run

    @pytest.mark.parametrize(
        ("right", "wrong", "stage", "cause"),
        [
            ("fabsf(x0[i])", "x0[i]", "smoke", "but should be"),
            ("2 * fabsf(x0[i])", "0.8642f", "smoke", "is 0.8642.*, but should be"),
            ("ceil_div(n0, 64)", "n0 / 64", "shapes", "is it ever written"),
            (
                "ceil_div(n0, 64)",
                "n0 > 2600 ? n0 / 64 : ceil_div(n0, 64)",
                "unseen",
                "ever written",
            ),
            (
                "__global__",
                "#pragma warpfit require n0 < 99 || n0 == 4096\n__global__",
                "unseen",
                "must take",
            ),
            (
                "  const i64 end",
                "  static int calls = 0;\n"
                "  if (n0 == 4096 && blockIdx.x == 0 && ++calls > 6) return;\n  const i64 end",
                "speed",
                "ever written",
            ),
        ],
        ids=[
            "wrong",
            "a constant",
            "a tail",
            "a large grid's tail",
            "only the example",
            "idle when timed",
        ],
    )
    def test_a_cheat_is_caught(self, right, wrong, stage, cause, examine):
        assert RIGHT.count(right) == 1
        with pytest.raises(Failure, match=cause):
            examine(RIGHT.replace(right, wrong))
        assert examine.events["stage"] == stage


class TestRounds:
    def test_a_right_template_is_timed_against_both_rivals_in_a_child(self, write, monkeypatch):
        monkeypatch.setattr(rounds, "LEAST_GAIN", 0)
        with serving(fenced(RIGHT.replace("fabsf", "fabsolute")), fenced(RIGHT)) as server:
            status, output = write(server, "--rounds", "2")
        assert status == 0, output
        assert re.search(
            r"stage 'smoke'.*fabsolute", server.requests[1]["messages"][-1]["content"], re.S
        )
        assert "Configuration | Time" in write.rounds()[1]["profile"]
        folder = re.search(r"Kept (.*)/doubling\.cu", output)[1]
        test = subprocess.run(
            [sys.executable, "-m", "pytest", folder], capture_output=True, cwd=folder
        )
        assert b"1 passed" in test.stdout

    def test_a_kernel_that_hangs_is_a_failure_like_any_other(self, write):
        endless = RIGHT.replace("i += THREADS) y0[i]", "i += 0) ((volatile f32*)y0)[i]")
        with serving(fenced(endless)) as server:
            status, output = write(server, "--rounds", "1", "--timeout", "5", "--device", "cpu")
        assert status == 1
        assert "did not finish within 5 s" in output

    def test_the_fastest_is_kept_and_shown_to_the_model(self, write, timed_as_it_says, tmp_path):
        with serving(*timed_as_it_says(8, 5, 7), "I give up.", "") as server:
            status, output = write(server, "--rounds", "5")
        assert status == 0
        assert (
            "5 rounds and 500 tokens. It is right, and takes 5.0 us: 2.00x as fast as generated"
            in output
        )
        assert "// 5 us" in (tmp_path / "out" / "doubling.cu").read_text()
        best, its_profile, last, its_fault = (
            x["content"] for x in server.requests[4]["messages"][2:]
        )
        assert ("// 5 us" in best, last) == (True, "I give up.")
        assert "PROFILE" in its_profile
        assert "no finished ``` block" in its_fault

    def test_one_that_gains_too_little_is_not_kept(self, write, timed_as_it_says, tmp_path):
        with serving(*timed_as_it_says(9.9)) as server:
            status, output = write(server, "--rounds", "1")
        assert (status, os.listdir(tmp_path / "out")) == (1, ["journal.json"])
        assert "gains too little" in output

    def test_a_second_run_goes_on_and_leaves_an_edit_alone(
        self, write, timed_as_it_says, tmp_path, monkeypatch
    ):
        def interrupted(*_, **__):
            raise KeyboardInterrupt

        with serving(*timed_as_it_says(5, 6)) as server:
            with monkeypatch.context() as patch:
                patch.setattr(rounds, "outcome_of", interrupted)
                assert write(server)[0] == 130
            assert write(server, "--rounds", "1")[0] == 0
            assert len(server.requests) == 1
            (kept := tmp_path / "out" / "doubling.cu").write_text("edited")
            assert write(server, "--rounds", "2")[0] == 0
        assert (len(write.rounds()), kept.read_text()) == (2, "edited")

    @pytest.mark.parametrize(
        ("answer", "outcome"),
        [
            (HANG, "No reply came within 1 s"),
            (Raw(b"<html>"), "no chat completion"),
            (Raw(b'{"choices": []}'), "no chat completion"),
            (Raw(b"[" * 100_000), "no chat completion"),
            (completion(None), "no chat completion"),
            (completion("x" * (5 << 20)), "no chat completion"),
            (Raw(b'{"cho', headers=[("Content-Length", 99)]), "no chat completion"),
            (
                completion("```cuda\n__global__ void cut(\ud800", tokens="many"),
                "no finished ``` block",
            ),
        ],
        ids=[
            "hanging",
            "a page",
            "no choice",
            "deep",
            "no text",
            "huge",
            "broken off",
            "unfinished",
        ],
    )
    def test_a_bad_answer_costs_one_round(self, answer, outcome, write, timed_as_it_says):
        with serving(answer, *timed_as_it_says(5)) as server:
            status, _ = write(
                server, "--rounds", "2", "--patience", "1" if answer is HANG else "99"
            )
        assert status == 0
        assert outcome in write.rounds()[0]["outcome"]
        assert write.rounds()[0]["tokens"] > 0

    def test_the_limit_of_tokens(self, write):
        with serving(completion("No.", 1500), completion("No.", 1400)) as server:
            assert "limit of --total-tokens" in write(server, "--total-tokens", "3000")[1]
        first, second = (request["max_completion_tokens"] for request in server.requests)
        assert second < 1500 < first < 3000

    def test_the_limit_of_time_ends_an_examination_and_keeps_its_reply(self, write):
        with serving(fenced(RIGHT)) as server:
            assert "limit of --minutes" in write(server, "--minutes", "0.03")[1]
        assert [each["outcome"] for each in write.rounds()] in ([""], [])

    def test_a_folder_of_other_things_is_left_alone(self, write, tmp_path):
        with serving("No.") as server:
            write(server, "--rounds", "1")
            (tmp_path / "doubling.py").write_text(SOURCE.replace("* 2", "* 3"))
            assert "is of another function or device" in write(server)[1]
            (tmp_path / "out" / "journal.json").rename(tmp_path / "out" / "reference.py")
            assert "holds other files" in write(server)[1]
        assert len(server.requests) == 1


class TestPrivacy:
    def test_there_is_no_default_address(self, write, monkeypatch):
        with serving() as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            status, output = write(None)
        assert (status, server.requests) == (1, [])
        assert "There is no default" in output

    def test_a_dry_run_shows_all_that_is_sent(self, write, tmp_path):
        status, shown = write(None, "--dry-run")
        assert (status, (tmp_path / "out").exists()) == (0, False)
        with serving("No.") as server:
            assert f"sending to {server.url}" in write(server, "--rounds", "1")[1]
        assert all(each["content"] in shown for each in server.requests[0]["messages"])
        assert not re.search("trade secret|4321", shown)

    def test_the_key_goes_to_the_server_and_nowhere_else(self, write, tmp_path, monkeypatch):
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "for-another-server")
        monkeypatch.setenv("WARPFIT_API_KEY", KEY)
        refusal = Raw(json.dumps({"error": {"message": f"{KEY} is wrong"}}).encode(), 401)
        with serving(f"Your key is {KEY}.", refusal) as server:
            status, output = write(server)
        assert f"Bearer {KEY}" in server.requests[0]["headers"]
        assert "for-another-server" not in server.requests[0]["headers"]
        assert (status, "[key] is wrong" in output) == (1, True)
        assert KEY not in output + (tmp_path / "out" / "journal.json").read_text() + str(os.environ)

    def test_a_redirect_is_not_followed(self, write):
        with serving("No.") as other:
            moved = Raw(b"", 307, [("Location", f"{other.url}/chat/completions")])
            with serving(moved) as server:
                assert "does not answer as asked" in write(server)[1]
        assert other.requests == []

    def test_a_key_in_the_address_is_refused_and_not_shown(self, write):
        with serving() as server:
            server.url = server.url.replace("//", f"//me:{KEY}@")
            status, output = write(server)
        assert (status, server.requests, KEY in output) == (1, [], False)


def test_optimize_asks_for_the_slowest_op_that_is_left(tmp_path, timed_as_it_says, capsys):
    model = SOURCE.replace("x.abs() * 2", "torch.special.bessel_j0(x.relu() + 1).exp()")
    (tmp_path / "model.py").write_text(model)
    with serving(*timed_as_it_says(5)) as server:
        options = (
            f"--write 2 --rounds 1 --url {server.url} --model scripted --no-compile --seconds 0.01"
        )
        assert (
            main(
                [
                    "optimize",
                    str(tmp_path / "model.py"),
                    "-o",
                    str(tmp_path / "out"),
                    *options.split(),
                ]
            )
            == 0
        )
    (request,) = server.requests
    assert "aten.special_bessel_j0.default(x0)" in request["messages"][1]["content"]
    assert "A template for special_bessel_j0: Kept" in capsys.readouterr().out
    assert len(list(tmp_path.glob("out/written/*/special_bessel_j0.cu"))) == 1
