"""Without an extra, its feature says how to install it."""

import subprocess
import sys

import pytest

WITHOUT = "import sys; sys.modules.update(dict.fromkeys(['mcp', 'starlette', 'uvicorn', 'inspect_ai', 'ray']))\n"


def python(code):
    return subprocess.run([sys.executable, "-c", WITHOUT + code], capture_output=True, text=True, check=False)


def test_the_mcp_server_needs_no_extra():
    done = python("import agentcell.cli.mcp; print('pydantic' in sys.modules)")
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("command", ["web"])
def test_a_command_prints_the_install_line(command):
    done = python(f"from agentcell.cli.main import main; sys.argv = ['', '{command}']; main()")
    assert done.returncode == 125 and done.stderr.endswith(f'pip install ".[{command}]"\n')
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(("module", "extra"), [("inspect_ai", "inspect"), ("ray", "ray")])
def test_a_module_raises_an_import_error_with_it(module, extra):
    done = python(f"try: import agentcell.{module}\nexcept ImportError as error: print(error)")
    assert done.stdout.endswith(f'pip install ".[{extra}]"\n')
