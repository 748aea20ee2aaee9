import os
import shutil
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import stand_ins
import torch
from hypothesis import settings

from precisionlab import record
from precisionlab.modes.switches import tf32_allowed


def mend_old_interpreter():
    """Before 3.8, Triton's interpreter may call int() on an array of one number, which a recent NumPy refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, *others):
        patch(tensor, *others)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton") and tuple(map(int, version("triton").split(".")[:2])) < (3, 8):
        mend_old_interpreter()

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def process_wide_switches():
    return {
        **{f"TF32 in {operation}": tf32_allowed(operation) for operation in ("matmul", "conv", "rnn")},
        "fp16 accumulation": torch.backends.cuda.matmul.allow_fp16_accumulation,
        "attention's fast path": torch.backends.mha.get_fastpath_enabled(),
    }


@pytest.fixture(autouse=True)
def switches_are_put_back():
    """Fail a test that leaves a switch changed. Otherwise a later one fails, and only if it gets the same worker."""
    before = process_wide_switches()
    yield
    assert process_wide_switches() == before, "This test left one of PyTorch's switches changed."


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def said(monkeypatch):
    """The list that takes each text given to `record.say`."""
    texts = []
    monkeypatch.setattr(record, "say", texts.append)
    return texts


@pytest.fixture
def stand_in(monkeypatch):
    """A function that makes `stand_ins.CUDA` answer as the named card until the test ends, and returns its NVML."""
    yield lambda card: stand_ins.stand_in_for(card, monkeypatch)
    stand_ins.forget_answers()


@pytest.fixture(scope="module")  # Playwright runs an event loop, which would upset the notebooks' kernels
def browser():
    """Headless Chromium, driven through Playwright."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
