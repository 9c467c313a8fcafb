"""What the deploy test does not reach."""

import pytest

from outlast_cdk.dependencies import BundleError, Target, check_size, install, resolve

LAMBDA = Target("3.13", "aarch64")


def names(pins):
    return {line.partition("==")[0] for line in pins.splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("outlast", ["outlast[openai,cdk]", "outlast[local, openai] @ git+file:///gone@main"])
def test_outlast_is_never_fetched_however_the_project_names_it(tmp_path, outlast):
    project = f'[project]\r\nname = "shop"\r\nversion = "1"\r\ndependencies = ["{outlast}", "moto"]\r\n'
    (tmp_path / "pyproject.toml").write_bytes(project.encode("utf-8-sig"))
    pinned = names(resolve(tmp_path, LAMBDA))

    assert {"openai", "pydantic-ai-slim", "psycopg-binary"} <= pinned
    assert not pinned & {"outlast", "anthropic", "moto", "aws-cdk-lib", "flask"}


@pytest.mark.slow
def test_a_dependency_that_cannot_be_met_is_named(tmp_path):
    (tmp_path / "requirements.txt").write_text("pydantic<2")

    with pytest.raises(BundleError, match="pydantic<2"):
        resolve(tmp_path, LAMBDA)


@pytest.mark.slow
def test_compiled_wheels_are_lambdas_and_not_this_machines(tmp_path):
    [pin] = (line for line in resolve(tmp_path, LAMBDA).splitlines() if line.startswith("pydantic-core"))
    install(pin, LAMBDA, tmp_path, tmp_path / "layer")

    assert [path.name for path in tmp_path.rglob("*.so")] == ["_pydantic_core.cpython-313-aarch64-linux-gnu.so"]


def test_an_oversized_bundle_is_refused_naming_its_largest_parts(tmp_path):
    (tmp_path / "weights").mkdir()
    with (tmp_path / "weights" / "model.bin").open("wb") as file:
        file.truncate(251 * 1024 * 1024)

    with pytest.raises(BundleError, match=r"251 MiB, and Lambda takes 250.*weights \(251 MiB\)"):
        check_size([tmp_path])
