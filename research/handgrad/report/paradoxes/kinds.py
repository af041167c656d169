"""The words for each kind of surprise, by its stored name. They may use a finding's facts, `slow` and `fast`."""

from typing import NamedTuple

from handgrad.report.language import Text


class Paradox(NamedTuple):
    title: Text
    observation: Text
    slow_side: Text  # in the tables and the plot
    fast_side: Text


_TWO_STEPS = Text(
    "A step takes {slow} ms in {on}, and {fast} ms in {other}.",
    "В реализации {on} итерация занимает {slow} мс, а в {other} — {fast} мс.",
)
_TWO_SIZES = Text(
    "In {on}, a step takes {slow} ms with {slow_size}, and {fast} ms with {fast_size}.",
    "В реализации {on} итерация занимает {slow} мс для {slow_size} и {fast} мс для {fast_size}.",
)
PARADOXES = {
    "gpu-loses": Paradox(
        Text("The GPU loses to the CPU", "Видеокарта оказывается медленнее процессора"),
        _TWO_STEPS,
        Text("GPU", "GPU"),
        Text("CPU", "CPU"),
    ),
    "flat-time": Paradox(
        Text("Time stays flat as the batch grows", "Батч растёт, а время почти не меняется"),
        Text(
            "In {on}, a step takes {first_ms} ms at batch {first}, and {slow} ms at batch {last}. Throughput is "
            "highest at batch {best}, at whose rate {last} rows would take {fast} ms.",
            "В реализации {on} итерация занимает {first_ms} мс на батче {first} и {slow} мс на батче {last}. Быстрее "
            "всего примеры обрабатываются на батче {best}; при такой скорости на батч {last} ушло бы {fast} мс.",
        ),
        Text("batch {last}", "батч {last}"),
        Text("at the rate of batch {best}", "при скорости как на батче {best}"),
    ),
    "first-call": Paradox(
        Text("The first call is far slower", "Первый вызов намного дольше остальных"),
        Text(
            "In {on}, the first step took {slow} ms, and a later one takes {fast} ms. It is timed again in a new "
            "process with empty compiler caches, where it can take far longer.",
            "В реализации {on} первая итерация заняла {slow} мс, а последующие занимают по {fast} мс. Повторные замеры "
            "идут в новом процессе с пустым кэшем компилятора, поэтому могут оказаться намного дольше.",
        ),
        Text("first call", "первый вызов"),
        Text("later calls", "последующие вызовы"),
    ),
    "no-synchronise": Paradox(
        Text("Timing without a synchronise shows too little", "Замер без синхронизации занижает время"),
        Text(
            "In {on}, a step takes {slow} ms, and a clock around one call shows {fast} ms.",
            "В реализации {on} итерация занимает {slow} мс, а таймер, остановленный сразу после вызова, показывает "
            "{fast} мс.",
        ),
        Text("step", "итерация"),
        Text("a clock around one call", "замер без синхронизации"),
    ),
    "copy-to-card": Paradox(
        Text(
            "Feeding the GPU outweighs the step",
            "Копирование данных на видеокарту занимает больше времени, чем вычисления",
        ),
        Text(
            "In {on}, a step takes {fast} ms when x is on the GPU, and {slow} ms when it starts in the host's memory.",
            "В реализации {on} итерация занимает {fast} мс, если x уже лежит в видеопамяти, и {slow} мс, если его "
            "нужно туда скопировать.",
        ),
        Text("x from the host", "с копированием x"),
        Text("x on the GPU", "x в видеопамяти"),
    ),
    "odd-width": Paradox(
        Text(
            "A smaller width is slower than a larger round one",
            "Меньший слой работает медленнее, чем больший, но выровненный",
        ),
        _TWO_SIZES,
        Text("{slow_size}", "{slow_size}"),
        Text("{fast_size}", "{fast_size}"),
    ),
    "idle-tensor-cores": Paradox(
        Text("Tensor cores do not speed up the step", "Тензорные ядра не дают ускорения"),
        Text(
            "TF32 makes a large matmul {gain} times as fast as fp32, which would take this step from {plain} ms to "
            "{fast} ms. In {on} it takes {slow} ms.",
            "В формате TF32 большие матрицы перемножаются в {gain:раз/раза/раз} быстрее, чем в fp32, так что итерация"
            " должна была бы сократиться с {plain} до {fast} мс. На деле в реализации {on} она занимает {slow} мс.",
        ),
        Text("step in TF32", "итерация в TF32"),
        Text("at the matmul's gain", "ожидаемое время"),
    ),
    "backward-ratio": Paradox(
        Text("Backward is not twice forward", "Обратный ход не вдвое дольше прямого"),
        Text(
            "In {on}, forward takes {forward} ms, and backward takes {backward} ms.",
            "Обычно считают, что обратный ход вдвое дольше прямого. Однако в реализации {on} "
            "прямой ход занимает {forward} мс, а обратный — {backward} мс.",
        ),
        Text("{longer}", "{longer}"),
        Text("{shorter}", "{shorter}"),
    ),
    "hidden-tf32": Paradox(
        Text("“fp32” is faster in JAX than in PyTorch", "В «fp32» JAX быстрее, чем PyTorch"),
        Text(
            "At the rate of a plain a @ b on large fp32 arrays, this step's arithmetic takes {slow} ms in PyTorch, "
            "and {fast} ms in JAX.",
            "Если судить по скорости обычного a @ b на больших матрицах fp32, вычисления одной итерации занимают "
            "{slow} мс в PyTorch и {fast} мс в JAX.",
        ),
        Text("PyTorch", "PyTorch"),
        Text("JAX", "JAX"),
    ),
    "cached-input": Paradox(
        Text("A step outruns the memory", "Итерация идёт быстрее, чем позволяет пропускная способность памяти"),
        Text(
            "In {on}, a step takes {fast} ms. It must move {megabytes} MB, which takes {slow} ms at the rate of a sum"
            " over a large array.",
            "В реализации {on} итерация занимает {fast} мс. При этом она читает и пишет не меньше {megabytes} МБ, а на "
            "такой объём при измеренной пропускной способности памяти нужно {slow} мс.",
        ),
        Text("its bytes from memory", "чтение из памяти"),
        Text("step", "итерация"),
    ),
    "numpy-wins": Paradox(
        Text("NumPy beats PyTorch", "NumPy быстрее PyTorch"),
        _TWO_STEPS,
        Text("PyTorch", "PyTorch"),
        Text("NumPy", "NumPy"),
    ),
    "more-threads": Paradox(
        Text("More threads are slower", "С ростом числа потоков программа замедляется"),
        Text(
            "In {on}, a step takes {slow} ms on {many} threads, and {fast} ms on {few}.",
            "В реализации {on} итерация занимает {slow} мс, если потоков {many}, и {fast} мс, если их {few}.",
        ),
        Text("threads: {many}", "{many:поток/потока/потоков}"),
        Text("threads: {few}", "{few:поток/потока/потоков}"),
    ),
    "triple-loop": Paradox(
        Text("A plain C++ loop loses to Python", "Наивное умножение матриц на C++ медленнее, чем на Python"),
        Text(
            "A matmul of {sizes} takes {slow} ms as three loops in C++, and {fast} ms as a @ b in NumPy.",
            "Умножение матриц {sizes} тремя вложенными циклами на C++ занимает {slow} мс, а выражение a @ b в NumPy —"
            " {fast} мс.",
        ),
        Text("C++", "C++"),
        Text("NumPy", "NumPy"),
    ),
    "wmma-loses": Paradox(
        Text("Hand-written WMMA loses to cuBLAS", "Собственное ядро на WMMA медленнее, чем cuBLAS"),
        _TWO_STEPS,
        Text("WMMA", "WMMA"),
        Text("cuBLAS", "cuBLAS"),
    ),
    "hand-wins": Paradox(
        Text("A hand-derived gradient beats autodiff", "Ручной градиент вычисляется быстрее автоматического"),
        _TWO_STEPS,
        Text("autodiff", "autograd"),
        Text("by hand", "вручную"),
    ),
    "less-work": Paradox(
        Text("Less work takes longer", "Меньший объём работы занимает больше времени"),
        _TWO_SIZES,
        Text("{slow_size}", "{slow_size}"),
        Text("{fast_size}", "{fast_size}"),
    ),
    "cliff": Paradox(
        Text("Time jumps from one size to the next", "Время растёт скачком при переходе к следующему размеру"),
        Text(
            "In {on}, a step takes {before} ms at {axis} = {smaller}. At that rate it would take {fast} ms at {axis} "
            "= {odd}, but it takes {slow} ms.",
            "В реализации {on} итерация занимает {before} мс при {axis} = {smaller}. При той же производительности для "
            "{axis} = {odd} хватило бы {fast} мс, а уходит {slow} мс.",
        ),
        Text("{slow_size}", "{slow_size}"),
        Text("at the rate of {axis} = {smaller}", "при скорости как для {axis} = {smaller}"),
    ),
    "narrower-type": Paradox(
        Text("A narrower type is slower", "В более узком формате чисел программа работает медленнее"),
        Text(
            "In {on}, the {phase} time is {slow} ms, and in {other_precision} it is {fast} ms.",
            "В реализации {on} {phase} занимает {slow} мс, а в формате {other_precision} — {fast} мс.",
        ),
        Text("{precision}", "{precision}"),
        Text("{other_precision}", "{other_precision}"),
    ),
    "backend-gap": Paradox(
        Text(
            "One back end is far slower, with no more arithmetic",
            "Одна реализация намного медленнее другой, хотя операций в ней не больше",
        ),
        _TWO_STEPS,
        Text("{on}", "{on}"),
        Text("{other}", "{other}"),
    ),
    "step-not-passes": Paradox(
        Text("A step is not the sum of its two passes", "Время итерации не равно сумме прямого и обратного хода"),
        Text(
            "In {on}, forward takes {forward} ms and backward {backward} ms, but a step takes {step} ms.",
            "В реализации {on} прямой ход занимает {forward} мс, обратный — {backward} мс, а итерация целиком — {step} "
            "мс.",
        ),
        Text("{longer}", "{longer}"),
        Text("{shorter}", "{shorter}"),
    ),
}
