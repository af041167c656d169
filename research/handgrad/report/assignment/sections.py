"""What the report says, section by section: first what the assignment asks for, and then all that supports it."""

import functools
from collections.abc import Sequence

from handgrad.bench.check.run import CheckRecord
from handgrad.bench.check.schedule import is_program
from handgrad.bench.timing.record import TimingRecord
from handgrad.compiler.lowering import step_for_any_batch
from handgrad.model import Network
from handgrad.report import check_summary
from handgrad.report import timing_summary as summary
from handgrad.report.assignment import five, plots
from handgrad.report.assignment.conclusions import conclusions, headlines
from handgrad.report.derivation.diagram import diagram
from handgrad.report.description import Description, code_parts, describe
from handgrad.report.document import Bullets, Code, Heading, Paragraph, Part, Section, Table, sections_of
from handgrad.report.language import Text, digits, title_in
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.style import backend_label
from handgrad.system.hardware.host import gibibytes

_PASSES = ("forward", "backward")
_OPENING = Text(
    "One network, with {parameters} parameters, is computed in the five ways that the assignment names, on batches of "
    "{batch} rows. The machine is {machine}. The network is:",
    "Одна и та же сеть ({parameters:параметр/параметра/параметров}, размер батча {batch}) реализована пятью "
    "способами, перечисленными в задании. Замеры выполнены на {machine}. Формула сети:",
)
_SHAPES = Text("The parameters are {shapes}.", "Размеры параметров: {shapes}.")
_AND = Text(" with ", " и ")
_KEY = Text(
    "A step is a forward and a backward pass together. The error is that of the loss or the gradient which is "
    "furthest from float64, relative to its size. PyTorch finds the gradients by autograd; in the others they are "
    "derived by hand.",
    "Итерация — это прямой и обратный ход вместе. Погрешность — наибольшее относительное отклонение функции ошибок и "
    "градиентов от эталона во float64. В PyTorch градиенты вычисляет autograd, в остальных реализациях они выведены "
    "вручную.",
)
_NOT_EXPORTED = Text(
    "The times of {languages} are those of handgrad's tuned kernels. The programs that handgrad export writes are "
    "simpler and slower.",
    "Для {languages} приведено время оптимизированного кода handgrad. Учебные программы, которые создаёт команда "
    "handgrad export, проще и работают медленнее.",
)
_ADD_PROGRAM = Text(
    " The option --program gives them rows of their own.", " Добавить их замеры в отчёт можно ключом --program."
)
_NOT_CHOSEN = Text("Not asked for by --backends: {letters}", "Не выбраны ключом --backends: {letters}")
_NO_TENSOR_CORES = Text(
    "This network has no matmul that is wide enough for tensor cores, so the CUDA kernels use the ordinary cores.",
    "В этой сети нет матричных умножений, подходящих для тензорных ядер, поэтому CUDA-версия считает на обычных ядрах.",
)

_TIMING_METHOD = Text(
    "The forward pass ends with the loss, and the backward pass gives every gradient. The inputs start on the device. "
    "One timing is the mean of as many calls as fill 20 ms, after a warm-up, and the clock stops only when the device "
    "has finished. The spread is the standard deviation over the mean. The other tables use the median, since one "
    "stray timing cannot move it.",
    "Прямой ход заканчивается вычислением функции ошибок, обратный даёт градиенты по всем параметрам. Данные заранее "
    "загружены на устройство. Один замер — это среднее время вызова в серии длительностью не менее 20 мс, после "
    "прогрева; таймер останавливается, только когда устройство закончило работу. Разброс — отношение стандартного "
    "отклонения к среднему. В остальных таблицах приведена медиана: она устойчива к выбросам.",
)
_TURNS = Text(
    "Each implementation had its own process, and those on one device took turns, two timings at a time. Timings that "
    "were unsteady, or that other programs disturbed, were retaken. A step is timed by itself, so it need not be the "
    "sum of the two passes: their kernels may be fused, for example.",
    "Каждая реализация работала в отдельном процессе; реализации на одном устройстве запускались по очереди, по два "
    "замера за раз. Нестабильные замеры и замеры, которым мешали другие программы, повторялись. Время итерации "
    "измерено отдельно, поэтому может отличаться от суммы двух ходов, например из-за слияния ядер.",
)
_TWO_COPIES = Text(
    " On the GPU, the calls alternate between two copies of the batch.", " На GPU две копии батча подаются по очереди."
)
_REPLAYED = Text(
    " These were timed as replays of a CUDA graph: {backends}.", " Через CUDA Graphs запускались: {backends}."
)
_OWN_CLOCK = Text(
    " A program's times are those that it wrote itself, and its step is their sum.",
    " Для собственной программы приведены замеры, которые она записала сама; время её итерации — их сумма.",
)

_CHECK = Text("Gradient check", "Проверка градиентов")
_SIZES = Text("The sizes of the check|size|network|batch", "Размеры для проверки|размер|сеть|батч")
_CHECK_METHOD = Text(
    "The check follows the assignment's order: Python against autograd, C++ against Python, and the GPU against the "
    "CPU. Each number is the largest ‖result − reference‖ / ‖reference‖ over the loss and the gradients, against "
    "float64 on the same rounded inputs. Under “all branches”, the inputs have many scales, and take both sides of "
    "any condition, such as a ReLU's. Under “one tile”, only one tile of 128 rows of the large batch carries any "
    "error, so a dropped tile cannot hide. That column has the worst of three such tiles.",
    "Проверка идёт в порядке, рекомендованном в задании: Python сравнивается с autograd, C++ — с Python, GPU — с CPU. "
    "В таблицах дана наибольшая погрешность ‖результат − эталон‖ / ‖эталон‖ по функции ошибок и всем градиентам; "
    "эталон вычислен во float64 на тех же округлённых данных. В столбце «все ветви» взяты данные разных масштабов, "
    "чтобы сработали обе ветви каждого условия, если они есть (как в ReLU). В столбце «один тайл» выход сети "
    "отличается от целевого только в одном тайле из 128 строк большого батча: так обнаруживается пропущенный тайл. "
    "Приведён худший из трёх таких опытов.",
)
_NO_GPU_CHECK = Text(" Nothing was checked on a GPU here.", " На GPU проверка здесь не выполнялась.")
_CHECK_BEFORE_TIMING = Text(
    "Every row was also checked at the timed size before it was timed: that is the error beside its times. Those "
    "that the tables above lack are checked only there.",
    "Кроме того, перед замерами каждая реализация проверена на измеряемом размере; эта погрешность указана рядом с её "
    "временем. Реализации, которых нет в таблицах выше, проверяются только на этом размере.",
)

_OTHERS = Text(
    "handgrad runs the same network in more ways than the assignment asks for. jax-autodiff is jax.grad, "
    "torch-compile is torch.compile, jax is our derivation under jax.jit, triton is our Triton kernels, and cublas is "
    "CUDA with the matmuls of cuBLAS. To find the paradoxes among them too, run handgrad explain on this report's "
    "folder.",
    "В handgrad есть и другие реализации той же сети: jax-autodiff — это jax.grad, torch-compile — torch.compile, jax "
    "— ручной градиент под jax.jit, triton — ядра на Triton, cublas — CUDA с умножением матриц из cuBLAS. Чтобы "
    "найти парадоксы и среди них, выполните команду handgrad explain для папки этого отчёта.",
)
_RATES_METHOD = Text(
    "Each row is credited with its own arithmetic: the hand derivation's, or that of autodiff following the formula. "
    "So a derivation that saves work can have the shorter step and the lower rate. A term of a matmul counts as two "
    "operations, and an element of anything else as one. The bytes are the least that a step must move, each input "
    "read once and each result written once; the real traffic is higher.",
    "Число операций у каждой реализации своё: по выведенным вручную формулам или по исходной формуле сети для "
    "autograd. Поэтому реализация, которая экономит вычисления, может быть быстрее по времени, но показывать меньше "
    "GFLOPS. Умножение со сложением в матричном произведении считается за две операции, поэлементное действие — за "
    "одну. Объём данных оценён снизу: каждый вход читается и каждый результат записывается один раз.",
)

_MACHINE_WORDS = Text("part|found|system|driver|none", "компонент|значение|ОС|драйвер|нет")
_CPU = Text("{cpu}, {threads} threads, {size}", "{cpu}, {threads:поток/потока/потоков}, {size}")
_GPU = Text("{gpu}, capability {capability}, {size}", "{gpu}, compute capability {capability}, {size}")


def _answer(net: Network, about: Description, timings: Sequence[TimingRecord], language: str) -> list[Part]:
    machine = _AND(language).join(filter(None, map(timings[0].hardware.get, ("cpu", "gpu"))))
    facts = {"parameters": digits(f"{about.parameters:,}", language), "batch": timings[0].batch, "machine": machine}
    timed = summary.timed(five.first_rows(timings))
    notes = [*summary.missing_rows(timings, language), *summary.noise_notes(timed, language)]
    if letters := [each.letter(language) for each in five.FIVE if not each.rows(timings)]:
        notes.append(_NOT_CHOSEN(language, {"letters": ", ".join(letters)}) + ".")
    if five.CUDA.rows(timed) and not any(value.op == "matmul" for value in step_for_any_batch(net, False).values):
        notes.append(_NO_TENSOR_CORES(language))
    if tuned := [name for name, way in (("C++", five.CPP), ("CUDA", five.CUDA)) if way.rows(timed)]:
        advice = _ADD_PROGRAM(language) * (not any(is_program(record.backend) for record in timings))
        notes.append(_NOT_EXPORTED(language, {"languages": Text(" and ", " и ")(language).join(tuned)}) + advice)
    shapes = ", ".join(f"{name} {list(shape)}".replace(" ", "\u00a0") for name, shape in about.shapes.items())
    name_of = functools.partial(five.short_name, language=language)
    return [
        Paragraph(_OPENING(language, facts)),
        Code(f"out = {about.formula}"),
        Paragraph(f"{about.conventions} {_SHAPES(language, {'shapes': shapes})} {about.reading}".strip()),
        five.table(timings, language),
        Paragraph(_KEY(language)),
        Bullets(notes),
        *([plots.medians(timed, language, name_of, "five")] if timed else []),
    ]


def _samples(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    return [summary.samples_table(timed, phase, language, lambda r: five.short_name(r, language)) for phase in _PASSES]


def _timings(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    turns = _TURNS(language) + _OWN_CLOCK(language) * any(is_program(record.backend) for record in timed)
    turns += _TWO_COPIES(language) * any(record.device == "gpu" for record in five.back_ends(timed))
    if replayed := dict.fromkeys(backend_label(record.backend, language) for record in timed if record.graph_replay):
        turns += _REPLAYED(language, {"backends": ", ".join(replayed)})
    if not (first := five.first_rows(timed)):
        return []
    figure = plots.samples(first, language, lambda record: five.short_name(record, language))
    return [*_samples(first, language), Paragraph(_TIMING_METHOD(language)), Paragraph(turns), figure]


def _check(checks: Sequence[CheckRecord], language: str) -> list[Part]:
    caption, *header = _SIZES.split(language)
    on_gpu = any(record.device == "gpu" and record.status != "skipped" for record in checks)
    sizes = ((check_summary.name_in(language, r.size), title_in(language, r.title), str(r.batch)) for r in checks)
    return [
        *[Paragraph(_CHECK_METHOD(language) + _NO_GPU_CHECK(language) * (not on_gpu))] * bool(checks),
        Table(header, list(dict.fromkeys(sizes)), 2, caption),
        *check_summary.error_tables(checks, language),
        Bullets(check_summary.failures(checks, language)),
        *check_summary.diagnoses(checks, language),
        Paragraph(_CHECK_BEFORE_TIMING(language)),
    ]


def _all_back_ends(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    def name_of(record: TimingRecord) -> str:
        return f"{backend_label(record.backend, language)}, {record.setting}"

    return [
        *[Paragraph(_OTHERS(language))] * bool(five.other_rows(timed)),
        Bullets(list(headlines(timed, language))),
        *summary.overview(timed, language),
        *([plots.medians(timed, language, name_of, "times")] if five.other_rows(timed) else []),
        *_samples(five.other_rows(timed), language),
        Heading(Text("Achieved rates", "Достигнутая производительность")(language)),
        Paragraph(_RATES_METHOD(language)),
        summary.rates_table(timed, language),
        plots.rates(timed, language, name_of),
    ]


def _machine(record: TimingRecord, language: str) -> Table:
    def memory(nbytes: int) -> str:
        return digits(gibibytes(nbytes), language).replace("GiB", Text("GiB", "ГиБ")(language))

    machine = record.hardware
    part, found, system, driver, none = _MACHINE_WORDS.split(language)
    facts = {
        system: machine["system"],
        "CPU": _CPU(language, machine | {"threads": record.threads, "size": memory(machine["memory_bytes"])}),
        "GPU": machine["gpu"] and _GPU(language, machine | {"size": memory(machine["gpu_memory_bytes"])}),
        "handgrad": record.handgrad_version,
        **{driver if name == "driver" else name: version for name, version in record.versions.items()},
    }
    return Table([part, found], [[name, value or none] for name, value in facts.items()], 2)


def sections(
    net: Network,
    checks: Sequence[CheckRecord],
    timings: Sequence[TimingRecord],
    seen: Sequence[ParadoxFinding],
    language: str,
) -> list[Section]:
    about, timed = describe(net, language), summary.timed(timings)
    figure, ours = filter(None, [diagram(net, language)]), five.back_ends(timed)
    parts: dict[Text, Sequence[Part]] = {
        Text("The five implementations", "Пять реализаций"): _answer(net, about, timings, language),
        Text("Ten timings", "Десять замеров"): _timings(timed, language),
        page.TITLE: page.as_one_section(seen, language) if seen else [],
        Text("Conclusions", "Выводы"): [Bullets(conclusions(checks, timings, seen, language))],
        Text("The network and its derivation", "Схема сети и вывод формул"): [*figure, *about.steps],
        _CHECK: _check(checks, language),
        Text("All the back ends", "Все реализации"): _all_back_ends(ours, language) if ours else [],
        Text("Hardware and versions", "Оборудование и версии программ"): [_machine(timings[0], language)],
        Text("The network's code", "Код сети"): code_parts(about, language),
    }
    return sections_of({title(language): own for title, own in parts.items()})
