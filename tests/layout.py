"""A contract for import-linter: other packages use only what a package's `__init__` offers."""

from importlinter import Contract, ContractCheck, fields, output


class OfferedNamesOnly(Contract):
    #: Folders that only group their parent's modules, and have no interface of their own.
    part_of_parent = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        found = []
        for module in sorted(graph.modules):
            package, _, name = module.rpartition(".")
            if name.startswith("_") and not graph.find_children(module):
                if package in self.part_of_parent:
                    package = package.rpartition(".")[0]
                importers = graph.find_modules_that_directly_import(module)
                outside = [
                    other for other in importers if not f"{other}.".startswith(f"{package}.")
                ]
                found += [f"{other} imports {module}" for other in sorted(outside)]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(f"{line}. Offer the name in that package's __init__.py.")
