import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxdiff import OnnxdiffError
from onnxdiff.testing.suite import read_suite

SUITE = """
[defaults]
input = ["x.npy", "mask=掩码.npy"]
sync-weights = true
backward = true
timeout = 60

[[check]]
model = "-net.py"
reference = "golden"
random-input = "2x3"
backward = false

[[compare]]
a = "a.py"
b = "b.py"
"""
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "models.onnxdiff.toml"

    def written(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_suite(path)

    return written


def test_each_run_takes_the_defaults_that_its_command_has(read):
    pair, alone = read(SUITE)
    assert (pair.name, alone.name) == ("a.py vs b.py", "-net.py")
    assert pair.arguments(update_reference=True) == [
        *("compare", "a.py", "b.py", "--input=x.npy", "--input=mask=掩码.npy"),
        *("--sync-weights", "--backward", "--timeout=60"),
    ]
    assert alone.arguments() == ["check", "./-net.py", "--timeout=60", "--reference=golden", "--random-input=2x3"]
    assert alone.arguments(update_reference=True)[-1] == "--update-reference"


def test_a_file_from_windows_reads_the_same(read):
    assert read("\ufeff" + SUITE.replace("\n", "\r\n").rstrip()) == read(SUITE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("sync-weights", "sync_weights", "key sync_weights is unknown. Write sync-weights"),
        ("reference =", "refrence =", r"in \[\[check\]\] number 1, the key refrence is unknown. Write reference"),
        ("[[check]]", "[[checks]]", "Write check"),
        ("[[check]]", "[check]", "double brackets"),
        ("[defaults]", "", "input is outside of any table"),
        ("backward = false", 'backward = "false"', "backward is 'false', and must be true or false"),
        ("timeout = 60", "timeout = true", "must be a number"),
        ('"x.npy"', "3", "text in quotes, or a list"),
        ("backward = false", "steps = 2", r"steps is a key of \[\[compare\]\] only"),
        ("backward = false", "update-reference = true", "--onnxdiff-update-references"),
        ("timeout = 60", 'json = "r.json"', "shared by all runs"),
        ('b = "b.py"', "", "b is missing"),
        ('"b.py"', r'"models\net.py"', "backslash"),
        ('"b.py"', '"b.py"\nname = "-net.py"', "two runs are called"),
        ("[defaults]", "```toml", "that line is '```toml'"),
        (SUITE, "", "nothing to run"),
    ],
    ids=lambda text: text[:20].encode("ascii", "ignore").decode(),
)
def test_a_mistake_is_named(read, old, new, words):
    with pytest.raises(OnnxdiffError, match=words):
        read(SUITE.replace(old, new))


keys = st.sampled_from(["defaults", "check", "compare", "a", "b", "model", "name", "input", "seed", "train", "", "x"])
values = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.dates() | st.sampled_from(["", "a.py", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
spliced = st.builds(
    lambda at, cut, text: SUITE.encode()[:at] + text + SUITE.encode()[at + cut :],
    st.integers(0, len(SUITE)),
    st.integers(0, 20),
    st.binary(max_size=4)
    | st.sampled_from([b"[", b"]]", b"{", b'"""', b".", b"\n[check.a]\n", b"=[" * 2, b"[" * 2000]),
)


@quick
@given(st.binary() | spliced | st.dictionaries(keys, values, max_size=3).map(tomlkit.dumps))
def test_any_bytes_give_a_suite_or_a_clear_error(read, content):
    try:
        runs = read(content)
    except OnnxdiffError as error:
        assert "models.onnxdiff.toml" in str(error)
    else:
        assert runs and all(isinstance(word, str) and "\0" not in word for run in runs for word in run.arguments())
