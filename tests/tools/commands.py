from click.testing import CliRunner

from trainguard.cli import cli


def command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
