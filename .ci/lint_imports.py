"""Runs import-linter on the contracts in pyproject.toml, with one more kind of contract."""

import grimp
from importlinter import Contract, ContractCheck, fields, output
from importlinter.cli import lint_imports_command


class OnlyFrom(Contract):
    """Only ``importers`` may import ``module``, a part of another package.

    The built-in contracts see another package only as a whole.
    """

    module = fields.StringField()
    importers = fields.ListField(subfield=fields.StringField())

    def check(self, graph: grimp.ImportGraph, verbose: bool) -> ContractCheck:
        package, _, part = self.module.partition(".")
        allowed = tuple(f"{name}." for name in self.importers)
        lines = [
            f"{importer}, line {found['line_number']}: {found['line_contents']}"
            for importer in graph.find_modules_that_directly_import(package)
            for found in graph.get_import_details(importer=importer, imported=package)
            if part in found["line_contents"] and not f"{importer}.".startswith(allowed)
        ]
        return ContractCheck(kept=not lines, metadata={"lines": lines})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["lines"]:
            output.print_error(line)


if __name__ == "__main__":
    lint_imports_command(["--no-cache", "--no-logo"])
