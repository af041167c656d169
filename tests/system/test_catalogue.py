import csv
import subprocess
import sys
from pathlib import Path

import pytest

from handgrad.errors import HandgradError
from handgrad.system.hardware import catalogue
from handgrad.system.hardware.architecture import tensor_types
from handgrad.system.hardware.catalogue import datasheet_of, gpu_named
from handgrad.system.hardware.gpu import Gpu

GIB = 2**30


def refusal(name):
    with pytest.raises(HandgradError) as caught:
        gpu_named(name)
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "taken"),
    [
        ("rtx3060", "RTX 3060 8GB"),
        ("RTX 3060 12GB", "RTX 3060 12GB"),
        ("3060 (12G)", "RTX 3060 12GB"),
        ("RTX 3060 Ti", "RTX 3060 Ti 8GB"),
        ("4060 ti 16 gb", "RTX 4060 Ti 16GB"),
        ("4070tisuper16GiB", "RTX 4070 Ti Super 16GB"),
        ("gtx 1080ti", "GTX 1080 Ti 11GB"),
        ("gtx_1060", "GTX 1060 3GB"),
        ("a6000", "RTX A6000 48GB"),
        ("mobile 4090", "RTX 4090 Laptop 16GB"),
        ("a100-80g", "A100 80GB"),
        ("h100", "H100 SXM 80GB"),
        ("H100 SXM5", "H100 SXM 80GB"),
        ("NVIDIA GeForce GTX 1650 Ti", "GTX 1650 Ti Laptop 4GB"),
        ("GeForce GTX 1060 with Max-Q Design", "GTX 1060 Laptop 3GB"),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX 3050 Laptop 6GB"),
        ("GeForce GTX TITAN X", "GTX Titan X 12GB"),
        ("TITAN X (Pascal)", "Titan X Pascal 12GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada 48GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX Pro 6000 96GB"),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX 3080 Ti Laptop 16GB"),
        ("NVIDIA GeForce RTX 5050 Laptop GPU", "RTX 5050 Laptop 8GB"),
        ("NVIDIA GeForce RTX 4090 D", "RTX 4090 D 24GB"),
        ("GeForce RTX 2080 Super with Max-Q Design", "RTX 2080 Super Laptop 8GB"),
        ("GTX 1070 Max-Q", "GTX 1070 Laptop 8GB"),
        ("Quadro T1000 with Max-Q Design", "Quadro T1000 Laptop 4GB"),
        ("NVIDIA T1000 8GB", "T1000 8GB"),
        ("GeForce MX130", "MX130 2GB"),
        ("Tesla M60", "M60 8GB"),
        ("Tesla T4", "T4 16GB"),
        ("Tesla P100-PCIE-16GB", "P100 16GB"),
        ("Tesla V100-SXM2-32GB", "V100 32GB"),
        ("NVIDIA A10G", "A10G 24GB"),
        ("A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM 80GB"),
        ("NVIDIA H100 PCIe", "H100 PCIe 80GB"),
    ],
)
def test_names_as_people_and_nvidia_smi_write_them(typed, taken):
    assert gpu_named(typed).name == taken


@pytest.mark.parametrize(
    "card",
    [
        Gpu("GTX 650 Ti 1GB", 30, 4, 49_152, GIB),
        Gpu("GTX 1060 3GB", 61, 9, 49_152, 3 * GIB),
        Gpu("GTX 1060 6GB", 61, 10, 49_152, 6 * GIB),
        Gpu("V100 16GB", 70, 80, 98_304, 16 * GIB),
        Gpu("T4 16GB", 75, 40, 65_536, 16 * GIB),
        Gpu("A100 40GB", 80, 108, 166_912, 40 * GIB),
        Gpu("H100 SXM 80GB", 90, 132, 232_448, 80 * GIB),
        Gpu("RTX 5080 16GB", 120, 84, 101_376, 16 * GIB),
    ],
    ids=lambda card: card.name,
)
def test_figures(card):
    assert gpu_named(card.name) == card


@pytest.mark.parametrize(
    ("name", "published"),
    [("V100", 14.1), ("T4", 8.1), ("A100", 19.5), ("RTX 3090", 35.6), ("RTX 4090", 82.6), ("H100", 67)],
)
def test_the_derived_fp32_rate_is_the_published_one(name, published):
    assert datasheet_of(gpu_named(name))["fp32_tflops"] == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize(
    ("derived", "quoted"),
    [("RTX 2060", "RTX 2080 Ti"), ("RTX 3060", "RTX 3090"), ("RTX 4060", "RTX 4090"), ("RTX A6000", "A40")],
)
def test_cards_of_one_design_have_one_ratio_of_tensor_rate_to_fp32(derived, quoted):
    first, second = (datasheet_of(gpu_named(name)) for name in (derived, quoted))
    ratio = first["tensor_tflops"] / first["fp32_tflops"]
    assert ratio == pytest.approx(second["tensor_tflops"] / second["fp32_tflops"], rel=0.01)


def test_every_card_with_tensor_cores_has_a_rate_and_its_source():
    for card in catalogue.rows():
        sheet = datasheet_of(card)
        has_tensor_cores = bool(tensor_types(card.name, card.capability))
        assert bool(sheet["tensor_tflops"]) == bool(sheet["tensor_source"]) == has_tensor_cores, card.name


def test_no_row_hides_another():
    for row in csv.DictReader(Path(catalogue.__file__).with_name("cards.csv").read_text().splitlines()):
        for name in filter(None, [row["model"], *row["other_names"].split("/")]):
            assert gpu_named(name).name.rpartition(" ")[0] == row["model"]
            for size in row["sizes"].split("/"):
                card = gpu_named(f"{name} {size}GB")
                assert (card.name, card.multiprocessors) == (f"{row['model']} {size}GB", int(row["multiprocessors"]))


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("RTX 3060 Super", ["RTX 3060"]),
        ("GTX 3090", ["RTX 3090"]),
        ("RTX A5000 Laptop GPU", ["RTX A5000"]),
        ("Tesla V100S-PCIE-32GB", ["V100"]),
        ("GH200", ["H200"]),
        ("A100-SXM4-40GB MIG 1g.5gb", ["A100"]),
        ("Titan X", ["GTX Titan X", "Titan X Pascal"]),
        ("RTX 6000", ["Quadro RTX 6000", "RTX 6000 Ada", "RTX A6000", "RTX Pro 6000"]),
        ("RTX 3060 6GB", ["RTX 3060 8GB", "RTX 3060 12GB", "RTX 3060 Laptop 6GB"]),
        ("A100 40GB 80GB", ["A100 40GB", "A100 80GB"]),
        ("T4 0GB", ["T4 16GB"]),
    ],
)
def test_a_near_miss_is_suggested_and_never_taken(typed, suggested):
    assert set(suggested) <= set(refusal(typed).partition("the nearest are ")[2].split(", "))


@pytest.mark.parametrize("name", ["", "NVIDIA", "12GB", "Radeon\nVII", None, 3060, b"T4"])
def test_what_names_no_card_is_refused_in_one_line_with_an_example(name):
    message = refusal(name)
    assert repr(name) in message
    assert "'RTX 3060'" in message
    assert "\n" not in message


def test_a_lookup_imports_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules)\n"
        "from handgrad.system.hardware.catalogue import gpu_named; gpu_named('T4')\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) == {"handgrad", "handgrad_native"}
