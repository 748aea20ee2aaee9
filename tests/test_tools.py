import zipfile

import environment
import project
import pytest
import wheels


def test_requirements_txt_follows_pyproject():
    assert (project.ROOT / "requirements.txt").read_text() == project.requirements_txt()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hosts_package_list_as_people_save_it(tmp_path, encoding):
    lines = ["# a comment", "Jinja2==3.1.4", "torch==2.7.0+cu126", "typing_extensions   4.12.2", "rich @ file:///x", ""]
    (tmp_path / "host.txt").write_bytes("\r\n".join(lines).encode(encoding))
    found = wheels.read_freeze(tmp_path / "host.txt")
    assert found == {"jinja2": (3, 1, 4), "torch": (2, 7, 0), "typing-extensions": (4, 12, 2), "rich": None}


def test_only_what_the_host_lacks_is_collected(tmp_path):
    graph = {"top": ["Old_One>=2", "same", "jedi"], "old_one": ["leaf"], "same": [], "leaf": [], "jedi": ["x"], "x": []}
    for name, needs in graph.items():
        with zipfile.ZipFile(tmp_path / f"{name}-2.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-2.0.dist-info/METADATA", "".join(f"Requires-Dist: {line}\n" for line in needs))
    chosen = wheels.lacking(list(tmp_path.iterdir()), {"top"}, {"old-one": (1, 9), "same": (2, 0)})
    assert [path.name.split("-")[0] for path in chosen] == ["leaf", "old_one", "top"]


def test_bindings_are_added_only_to_a_cuda_torch_that_lacks_them():
    assert environment.bindings_for({"nvidia-cuda-nvrtc-cu12": (12, 6, 77)}) == ["cuda-bindings==12.*"]
    assert environment.bindings_for({"nvidia-cuda-nvrtc": (13, 0), "cuda-bindings": (13, 0)}) == []
    assert environment.bindings_for({"torch": (2, 7)}) == []
