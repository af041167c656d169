"""Why a run gave no result. Records hold that in English, and the usual reasons are told here in Russian too."""

import re

from handgrad.report.language import digits

_RUSSIAN = {
    r"no GPU: no NVIDIA driver.*": "нет видеокарты NVIDIA или не установлен её драйвер",
    r"no GPU: the NVIDIA driver offers no GPU.*": "драйвер NVIDIA не видит ни одной видеокарты",
    r".*a GPU only under Linux.*": "handgrad работает с видеокартой только в Linux; в Windows используйте WSL 2",
    r".*no C\+\+ compiler was found.*": "не найден компилятор C++; установите g++ (apt install g++) или clang++",
    r".*nvcc was not found.*": (
        "не найден nvcc; установите CUDA Toolkit или выполните в папке handgrad pip install '.[nvcc]'"
    ),
    r"(\S+) in (\S+) needs capability (\S+), and the (.*) has (\S+);.*": (
        "для {0} в {1} нужна compute capability не ниже {2}, а у {3} она равна {4}"
    ),
    r"no answer in (\S+) s": "прошло {0} с",
    r"(?:after [\w ]+, )?(.*) is off by (\S+), and the bound is (\S+)": "погрешность {0} равна {1} при допуске {2}",
    r"(?:after [\w ]+, )?(.*) is NaN, infinite or misshapen": (
        "{0} содержит NaN или бесконечность либо имеет неверный размер"
    ),
    r"rounding alone may change.*": "погрешность округления здесь так велика, что сравнение ничего не покажет",
    # Those of a user's program.
    r"it hung: it had not finished after (\S+) s.*": (
        "программа зависла: за {0} с она не завершилась и была остановлена"
    ),
    r"it crashed with signal (.*)": "программа аварийно завершилась по сигналу {0}",
    r"it exited with status (.*)": "программа завершилась с кодом {0}",
    r"it cannot be started: (.*)": "программа не запускается: {0}",
    r"it did not write (.*) into the folder.*": "программа не записала {0} в папку, указанную в --case",
    r"(\S+) has (\d+) bytes, and must have (\d+), for (.*) float32 values?": (
        "размер файла {0} в байтах — {1}, а должен быть {2} ({3} во float32)"
    ),
    r"(\S+) holds NaN": "в файле {0} есть NaN",
    r"(\S+) holds infinity": "в файле {0} есть бесконечность",
    r"(\S+) cannot be read: (.*)": "файл {0} не читается: {1}",
    r"line (\d+) of times.txt is (.*), and must be like (.*)": (
        "строка {0} файла times.txt — {1}, а ожидается строка вида {2}"
    ),
    r"it wrote no times.*": (
        "программа не записала замеры; добавьте в times.txt строки вида «forward 0.21» и «backward 0.33» (время в мс)"
    ),
    r"a time in times.txt is 0.*": (
        "в times.txt есть нулевое время; возьмите более точный таймер и выводите больше знаков"
    ),
}
_ENDINGS = {
    r"; its last line was: (.*)": "; последняя строка вывода: {0}",
    r"; it may be in (\w+)": "; возможно, числа записаны в {0}",
    r"; numpy.save adds.*": "; numpy.save добавляет заголовок, поэтому используйте tofile",
    r"; it holds text.*": "; в нём текст, а нужна двоичная запись через fwrite или tofile",
    r" in (\d+) of (\d+) places, first at (.*)": " (таких элементов {0} из {1}, индекс первого — {2})",
}


def without_subject(reason: str) -> str:
    """Leaves out which back end cannot run, so that several can share the reason."""
    return re.sub(r"^[\w-]+ cannot run(?: on the [CG]PU)?: ", "", reason)


def reason_in(language: str, reason: str) -> str:
    """Any other reason, such as a library's own error, is quoted as it is."""
    if language == "en":
        return reason
    start, end = reason, ""
    for pattern, words in _ENDINGS.items():
        if not end and (found := re.search(f"{pattern}$", reason)):
            start, end = reason[: found.start()], words.format(*found.groups())
    for pattern, words in _RUSSIAN.items():
        if found := re.fullmatch(pattern, start):
            fields = (
                digits(each, language) if re.fullmatch(r"\d\.\de[-+]\d+", each) else each for each in found.groups()
            )
            return words.format(*fields) + end
    return reason
