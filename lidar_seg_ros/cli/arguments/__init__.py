"""The arguments of the commands. These modules import no numerical library, so that `--help` is immediate."""
