"""`handgrad memory` runs a user's file to build its model, and must harm nothing that the user has."""

import pytest

import handgrad
from support import cli

MODEL = "import torch\nmodel = torch.nn.Linear(4, 2)\n"


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (file := tmp_path / "runs/kept.npz").write_text("trained")
    yield file
    assert file.read_text() == "trained"


SAVING = [
    "torch.save(model.state_dict(), 'runs/kept.npz')",
    "with open('runs/kept.npz', 'r+b') as file: torch.save(model.state_dict(), file)",
    "with open('new.pt', 'wb') as file: torch.save(model.state_dict(), file)",
    "from safetensors.torch import save_model; save_model(model, 'runs/kept.npz')",
    "from safetensors.flax import save_file; save_file({}, 'runs/kept.npz')",
    "torch.jit.script(model).save('runs/kept.npz')",
    "torch.export.save(None, 'runs/kept.npz')",
    "model(torch.ones(4)).sum().backward()",
]
OVERWRITING = [
    "import pickle; pickle.dump(model.state_dict(), open('runs/kept.npz', 'wb'))",
    "import pathlib, pickle; pickle.dump(model, pathlib.Path('runs/kept.npz').open('wb'))",
    "import h5py; h5py.File('runs/kept.npz', 'w')",
    "import numpy; numpy.savez('runs/kept.npz', [1])",
    "open('runs/kept.npz', 'w').close()",
    "import os; open('new', 'w').close(); os.replace('new', 'runs/kept.npz')",
    "import shutil; shutil.rmtree('runs')",
]


@pytest.mark.parametrize("line", SAVING + OVERWRITING)
def test_a_file_that_trains_saves_or_deletes_is_stopped_there(kept, tmp_path, line):
    (tmp_path / "model.py").write_text(MODEL + line)
    deed = "trains or saves" if line in SAVING else r"overwrites or deletes \S*kept.npz"
    with pytest.raises(handgrad.HandgradError, match=f"line 3: it {deed} when it is imported"):
        handgrad.memory("model.py:model", input_shape=(4,))


@pytest.mark.parametrize(
    "script",
    [
        MODEL + "torch.save(model, 'runs/kept.npz')",
        "import keras\nmodel = keras.Sequential([keras.layers.Dense(2)])\nmodel.fit([[1.0]], [1.0])",
    ],
    ids=["torch", "keras"],
)
@pytest.mark.exhaustive
def test_so_is_a_script_that_the_file_imports_with_its_framework(kept, tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "model.py").write_text("from train import model")
    done = cli("memory", "model.py:model", "--input", "4")
    assert done.returncode == 2 and "line 1: it trains or saves" in done.stderr


def test_a_file_may_have_files_of_its_own_and_import_a_sibling_late(kept, tmp_path):
    (tmp_path / "late_sibling.py").write_text("def same(x): return x")
    (tmp_path / "model.py").write_text(
        MODEL + "import os, pathlib; pathlib.Path('own').write_text('a'); os.remove('own')\n"
        "import io, logging; torch.save({}, io.BytesIO()); logging.FileHandler('runs/kept.npz', 'w').close()\n"
        "model.register_forward_hook(lambda _, __, out: __import__('late_sibling').same(out))"
    )
    assert handgrad.memory("model.py:model", input_shape=(4,)).parameters == 10


@pytest.mark.parametrize("layers", [".layers", "users_project.layers"])
def test_a_file_may_be_part_of_a_package(kept, tmp_path, layers):
    (folder := tmp_path / "users_project").mkdir()
    (folder / "layers.py").write_text("from torch.nn import Linear")
    (folder / "model.py").write_text(f"from {layers} import Linear\nmodel = Linear(4, 2)")
    assert handgrad.memory("users_project/model.py:model", input_shape=(4,)).parameters == 10
