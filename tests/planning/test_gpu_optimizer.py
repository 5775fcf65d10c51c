"""The optimizer's passes over memory, in the step as it is compiled for eight H100s."""

import collections
import os
import re

import pytest

from gshard_moe.planning.gpu_devices import missing_compiler
from tests.commands import command, settings

INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = .*? ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
VIEWS = "bitcast", "get-tuple-element"  # which move nothing


class Program:
    def __init__(self, text):
        self.opcode, self.operands, self.state = {}, {}, {}
        self._users = collections.defaultdict(list)
        entry = text.partition("\nENTRY")[2]
        for name, opcode, operands, rest in INSTRUCTION.findall(entry):
            self.opcode[name], self.operands[name] = opcode, re.findall(r"%([\w.-]+)", operands)
            for operand in self.operands[name]:
                self._users[operand].append(name)
            if opcode == "parameter" and (path := re.search(r'op_name="state\.([^"]*)', rest)):
                self.state[int(operands)] = name, path[1]
        self.results = self.operands[re.search(r"ROOT %(\S+)", entry)[1]]

    def readers(self, name):
        found = set()
        for user in self._users[name]:
            found |= self.readers(user) if self.opcode[user] in VIEWS else {user}
        return found

    def writer(self, name):
        return self.writer(self.operands[name][0]) if self.opcode[name] in VIEWS else name

    def before(self, names):
        """All that these depend on."""
        found = set()
        while names := {operand for name in names for operand in self.operands[name]} - found:
            found |= names
        return found


@pytest.mark.skipif(bool(missing_compiler()), reason=missing_compiler() or "")
@pytest.mark.slow
@pytest.mark.parametrize(("name", "moments"), [("adamw", "float32"), ("muon", "bfloat16")])
def test_one_kernel_reads_and_writes_each_weight_and_moment(name, moments, tmp_path):
    small = settings(
        "model={width: 256, hidden: 512, decoder_layers: 1, num_experts: 16, dtype: bfloat16}",
        f"train.optimizer={{name: {name}, moments: {moments}}}",
    )
    dump = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit__update"
    env = os.environ | {"XLA_FLAGS": dump, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command("plan", "--config=tiny_lm", "--topology=h100:8", "--compile", *small, env=env)
    (path,) = tmp_path.glob("*after_optimizations.txt")
    program = Program(path.read_text())

    # What leads to the metrics, such as the gradients' norm, is the model's reading.
    of_model = program.before(program.results[len(program.state) :])
    assert len(program.state) > 20
    for number, (parameter, path) in program.state.items():
        writer = program.writer(program.results[number])
        assert program.readers(parameter) - of_model == {writer}, path
