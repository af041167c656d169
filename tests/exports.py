"""Builds and runs exported programs."""

import re
import subprocess

GXX = ["g++", "-O2", "-march=native", "-pthread", "-Wall", "-Werror"]


def written(folder, file, text):
    (folder / file).write_text(text, encoding="utf-8")
    return folder / file


def compiled(folder, command, file, text):
    written(folder, file, text)
    done = subprocess.run([*command, file], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [folder / "a.out"]


def run(program, arguments="", **options):
    return subprocess.run([*program, *arguments.split()], capture_output=True, text=True, timeout=600, **options)


def assert_passes(done, devices=1):
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    errors = re.findall(r"error (\S+), bound (\S+)", done.stdout)
    assert len(errors) >= 4 * devices and all(float(error) <= float(bound) for error, bound in errors)
    losses = [list(map(float, line.split(" > "))) for line in re.findall(r"the loss: (.+)", done.stdout)]
    assert len(losses) == devices and all(curve[-1] < curve[0] for curve in losses)
    times = re.findall(r"(forward|backward), ms: ([^(]+)", done.stdout)
    assert [(name, len(ten.split())) for name, ten in times] == [("forward", 10), ("backward", 10)] * devices
