import pytest

from onnxdiff import OnnxdiffError
from onnxdiff.sides.names import find_model


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in [
        "net.py",
        "v1.2.py",
        "package/__init__.py",
        "package/layers.py",
        "lone/any.py",
        "two/x.py",
        "two/y.py",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise RuntimeError('finding a model must not run it')")
    (tmp_path / "net.pt").touch()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "member"),
    [
        ("net", "net.py", None),
        ("net.py:Small", "net.py", "Small"),
        ('net:Net("a:b/c", sizes=[1, -2])', "net.py", 'Net("a:b/c", sizes=[1, -2])'),
        ("v1.2", "v1.2.py", None),
        ("package", "package/__init__.py", None),
        ("lone:build", "lone/any.py", "build"),
    ],
)
def test_files_and_folders(name, file, member, tmp_path):
    source = find_model(name)
    assert (source.file, source.member) == (tmp_path / file, member)


@pytest.mark.parametrize("module", ["package.layers", "torchvision.models"])
def test_importable_modules(module):
    source = find_model(f"{module}:Net")
    assert (source.file, source.module, source.member) == (None, module, "Net")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "no absent.py"),
        ("absent.py", "no such file"),
        ("two", "x.py, y.py"),
        ("net.pt", "not a Python file"),
        ("net:Net(resnet18)", "resnet18 is no literal"),
        ("net:Net(1", "Cannot read Net"),
    ],
)
def test_names_that_stand_for_no_model(name, message):
    with pytest.raises(OnnxdiffError, match=message):
        find_model(name)
