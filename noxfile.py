"""The golden vectors and saved states, on the oldest and newest supported Python and NumPy."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True

TESTS = ["randomness", "samplers", "progress", "loader", "frozen/test_states.py"]


@nox.session
@nox.parametrize(
    ("python", "libraries"),
    [("3.10", ["numpy==1.26.*", "msgspec==0.18.6"]), ("3.13", ["numpy", "msgspec"])],
    ids=["oldest", "newest"],
)
def orders(session: nox.Session, libraries: list[str]) -> None:
    session.install(
        ".[files]", *libraries, "pytest", "pytest-timeout", "hypothesis", "pandas", "scipy"
    )
    session.run("pytest", "-q", *(f"tests/{name}" for name in TESTS))
