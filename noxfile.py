"""The golden vectors and saved states, on the oldest and newest supported Python and NumPy."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True

TESTS = [
    "randomness",
    "samplers",
    "progress",
    "streams",
    "loader",
    "frozen/test_states.py",
    "sources/test_source.py",
]
NEED_TORCH = [
    "samplers/test_batching",
    "samplers/test_custom",
    "samplers/test_labels",
    "streams/test_frameworks",
]
TOOLS = ["pytest", "pytest-timeout", "hypothesis", "pandas", "scipy", "pyyaml", "zstandard"]


@nox.session
@nox.parametrize(
    ("python", "libraries"),
    [("3.10", ["numpy==1.26.*", "msgspec==0.18.6", "pyarrow==16.*"]), ("3.13", [])],
    ids=["oldest", "newest"],
)
def orders(session: nox.Session, libraries: list[str]) -> None:
    session.install(".[files]", *libraries, *TOOLS)
    left_out = (f"--ignore=tests/{name}.py" for name in NEED_TORCH)
    session.run("pytest", "-q", *(f"tests/{name}" for name in TESTS), *left_out)
