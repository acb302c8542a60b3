"""The emulator has to refuse faulty code, or the kernel's passing on it would show nothing."""

import re

import jax
import numpy as np
import pytest
from emulator import Fault, cards, threads
from rollouts import arguments, assert_matches_reference, rollout

on_the_kernel = pytest.mark.parametrize("backend", ["mosaic"], indirect=True)

COPY = """
.visible .entry copy(.param .u64 copy_param_0, .param .u64 copy_param_1)
{
    ld.param.b64 %rd1, [copy_param_0];
    ld.param.b64 %rd2, [copy_param_1];
    mov.u32 %r1, %tid.x;
    mov.u32 %r2, %ctaid.x;
    mad.lo.s32 %r3, %r2, 64, %r1;
    mad.wide.u32 %rd3, %r3, 4, %rd1;
    mad.wide.u32 %rd4, %r3, 4, %rd2;
    setp.lt.u32 %p1, %r1, 5;
    ld.global.b32 %r4, [%rd3];
    bar.sync 0;
    st.global.b32 [%rd4], %r4;
    ret;
}
"""


def run_text(ptx, source):
    result = np.zeros_like(source)
    kernel = cards.Kernel(ptx, blocks=2, threads=64, shared_bytes=0, parameters=[0, 1], registers=0, spilled_bytes=0)
    threads.run(kernel, [source], [result])
    return result


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[%rd3]", "[%rd3+2]", "misaligned"),
        ("ld.global.b32 %r4", "ld.global.v2.b32 {%r4, %r5}", "8 bytes is misaligned"),
        ("[%rd4]", "[%rd4+1]", "misaligned"),
        ("[%rd3]", "[%rd3+4]", "out of bounds"),
        ("[%rd4]", "[%rd4+-4]", "out of bounds"),
        ("[%rd4]", "[%rd2]", "written twice"),
        ("%r2, 64", "%r2, 0", "written twice"),
        ("st.global", "@%p1 st.global", "never written"),
        ("[%rd4]", "[%rd3]", "an input is written"),
        ("[%rd3]", "[%rd4]", "an output is read"),
        ("bar.sync", "@%p1 bar.sync", "only some of 64 threads arrive"),
        ("bar.sync 0", "@%p1 shfl.sync.bfly.b32 %r4, %r4, 1, 31, -1", "only some of 32 threads arrive"),
        ("], %r4", "], %r9", "%r9 is read before it is written"),
        ("bar.sync 0", "popc.b32 %r4, %r4", "unknown instruction: popc"),
        ("bar.sync 0", "add.sat.s32 %r4, %r4, 0", "unknown instruction: add.sat"),
    ],
)
def test_a_faulty_copy_is_refused(old, new, complaint):
    source = np.arange(128, dtype=np.int32)
    np.testing.assert_array_equal(run_text(COPY, source), source)
    with pytest.raises(Fault, match=complaint):
        run_text(COPY.replace(old, new), source)


def test_threads_leave_a_loop_each_in_its_own_time():
    triangle = """
        mov.b32 %r5, %r4;
    $L_again:
        sub.s32 %r5, %r5, 1;
        add.s32 %r4, %r4, %r5;
        setp.gt.s32 %p2, %r5, 0;
        @%p2 bra $L_again;
        bar.sync 0"""
    n = np.arange(1, 129, dtype=np.int32)
    np.testing.assert_array_equal(run_text(COPY.replace("bar.sync 0", triangle), n), n * (n + 1) // 2)


def check_with_edited_code(backend, monkeypatch, edit):
    """Several warps share each trajectory here, so they meet in shared memory."""
    given = arguments("discounted_returns", rollout((2, 512), 1, ends=0), gamma=0.999)
    run = threads.run
    monkeypatch.setattr(threads, "run", lambda kernel, *arrays: run(kernel._replace(ptx=edit(kernel.ptx)), *arrays))
    assert_matches_reference("discounted_returns", given, backend)


on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a card runs the kernel itself")


@on_a_cpu
@on_the_kernel
@pytest.mark.parametrize(
    ("number", "complaint"),
    [(1, "reads what another has just written"), (2, "overwrites what another has just read")],
)
def test_the_kernel_fails_without_a_barrier(backend, monkeypatch, number, complaint):
    def remove_barrier(ptx):
        barrier = list(re.finditer(r"bar.sync [^;]*, 128;", ptx))[number]
        return ptx[: barrier.start()] + ptx[barrier.end() :]

    with pytest.raises(jax.errors.JaxRuntimeError, match=f"a barrier is missing: a thread {complaint}"):
        check_with_edited_code(backend, monkeypatch, remove_barrier)


@on_a_cpu
@on_the_kernel
def test_the_kernel_fails_with_a_wrong_shuffle(backend, monkeypatch):
    check_with_edited_code(backend, monkeypatch, lambda ptx: ptx)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_with_edited_code(backend, monkeypatch, lambda ptx: ptx.replace(", 16, 31, -1;", ", 8, 31, -1;"))
