"""A T5 encoder whose plan forgets that one module's partial outputs have to be summed."""

from dataclasses import dataclass

from megasweep.sweeps.workloads.t5_encoder import T5Encoder


@dataclass(frozen=True, kw_only=True)
class WrongPlan(T5Encoder):
    unsummed: str | None

    def program(self, settings, layout):
        program = super().program(settings, layout)
        if self.unsummed:
            program.arguments["plan"][self.unsummed]["all_reduce"] = False
        return program
