"""The way from a data set to a batch: the split, the order, the statistics and the feed."""

from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handgrad import HandgradError
from handgrad.training import feed, scaling
from handgrad.training.data import DataSource, Rows, read
from handgrad.training.history import History
from handgrad.training.loop import TrainingLoop
from handgrad.training.mesh import DeviceMesh
from handgrad.training.schedule import Permutation, Schedule, Split, permuted


@given(st.integers(1, 5000), st.integers(0, 2**32 - 1), st.integers(0, 1000))
def test_a_permutation_takes_each_place_once_and_can_be_undone(size, seed, stream):
    permutation, places = Permutation(size, seed, stream), np.arange(size)
    assert sorted(images := permutation(places)) == list(places)
    assert list(permutation(images, inverse=True)) == list(places)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 65, 1000, 9802])
def test_a_device_shuffles_as_the_host_does(size):
    permutation, places = Permutation(size, 11, size), np.arange(size, dtype=np.uint32)
    assert list(permuted(permutation.table(), size, places)) == list(permutation(np.arange(size)))


def test_the_order_is_the_one_that_stored_runs_depend_on():
    assert list(Permutation(10, 0, 0)(np.arange(10))) == [9, 8, 4, 1, 7, 2, 0, 5, 6, 3]
    assert list(Permutation(3 * 10**9, 2**32 - 1, 7)(np.arange(3))) == [2527431049, 2891797464, 2789516728]


def test_over_many_seeds_a_row_is_as_likely_at_one_place_as_at_another():
    counts = np.zeros((12, 12))
    for seed in range(3000):
        counts[np.arange(12), Permutation(12, seed, 1)(np.arange(12))] += 1
    assert ((counts - 250) ** 2 / 250).sum() < 200  # χ² with 121 degrees of freedom passes this once in 100,000


@given(st.integers(2, 300), st.data())
def test_a_schedule_trains_on_each_row_once_an_epoch_and_scores_the_others(rows, data):
    split = Split(rows, data.draw(st.integers(1, rows - 1)), seed=rows)
    batch, at_once, shares = (data.draw(st.integers(1, most)) for most in (split.training, 9, 4))
    schedule = Schedule(split, 0, batch, 3, at_once, shares)
    orders = list(schedule.batches(range(1)))

    def rows_of(orders, trains):
        return [row for order in orders if order.trains == trains for row in order.rows.ravel()[: order.count]]

    learnt, scored = rows_of(orders, True), rows_of(orders, False)
    assert sorted(learnt + scored) == list(range(rows))
    assert split.is_training(np.array(learnt)).all() and not split.is_training(np.array(scored)).any()
    assert [order.ends_epoch for order in orders] == [False] * (len(orders) - 1) + [True]
    assert max(order.rows.size for order in orders) < schedule.rows_per_call + shares
    done = data.draw(st.integers(0, schedule.steps_per_epoch))
    assert rows_of(schedule.batches(range(1), done), True) == learnt[done * batch :]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("streams", [True, False])
def test_rows_sorted_by_class_arrive_once_an_epoch_paired_and_mixed(streams, device, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_PIECE_BYTES", 2000)
    monkeypatch.setattr(feed, "UPLOAD_BYTES", 50_000)
    numbers = np.arange(10_007, dtype=np.float32)[:, None]
    np.save(tmp_path / "x.npy", numbers.repeat(5, axis=1))
    data, mesh = read(DataSource(tmp_path / "x.npy", numbers), "values", print), DeviceMesh("jax", device, 1)
    schedule = Schedule(Split(10_007, 0, 0), 0, 100, 0, 3)
    orders = (order for order in schedule.batches(range(2)) if order.trains)
    deliveries = feed.streamed(data, mesh, orders, 300) if streams else feed.resident(data, mesh, orders)
    batches, running = [], None

    def use(order, chunk):
        for picks in np.asarray(chunk.picks)[: order.steps]:
            x, y = np.asarray(chunk.x[picks]), np.asarray(chunk.y[picks])
            assert (x == y).all()
            batches.append(y[:, 0].astype(int))

    with closing(deliveries):
        for order, delivery in deliveries:  # as late as the contract allows: after the next chunk has arrived
            chunk = delivery.result()
            if running:
                use(*running)
            running = order, chunk
        use(*running)
    first, second = np.concatenate(batches[:101]), np.concatenate(batches[101:])
    assert sorted(first) == sorted(second) == list(range(10_007)) and (first == second).mean() < 0.01
    assert min(len(set(batch * 10 // 10_007)) for batch in batches if len(batch) == 100) >= 9


def test_a_survey_is_of_the_training_rows_without_their_gaps(monkeypatch):
    monkeypatch.setattr(scaling, "_BLOCK_ELEMENTS", 40)
    random = np.random.default_rng(0)
    x = (random.standard_normal((3001, 4)) * [1, 1e-3, 10, 0] + [0, 5, 1e7, 2]).astype(np.float32)
    x[random.random(x.shape) < 0.1] = np.nan
    split = Split(len(x), 1000, 0)
    found, training = scaling.survey(Rows([x]), split.is_training, str), x[split.training_rows(np.arange(2001))]
    np.testing.assert_allclose(found.mean, np.nanmean(training, 0, np.float64), rtol=1e-12)
    np.testing.assert_allclose(found.deviation, np.nanstd(training.astype(np.float64), 0), rtol=1e-9)
    assert (found.least == np.nanmin(training, 0)).all() and (found.most == np.nanmax(training, 0)).all()
    assert found.incomplete_rows == np.isnan(x).any(axis=1).sum()
    x[2900, 2] = -np.inf
    with pytest.raises(HandgradError, match="row 2900, column 2: the value is outside"):
        scaling.survey(Rows([x]), split.is_training, "row {}, column {}".format)


@pytest.mark.parametrize(
    ("arrives_in_time", "events"),
    [(True, ["start", "start", "end", "end"]), (False, ["start", "end", "start", "end"])],
)
def test_rows_that_arrive_during_a_call_are_queued_behind_it(arrives_in_time, events):
    seen, first, late = [], Future(), Future()
    first.set_result(None)

    class Running:
        def block_until_ready(self):
            if arrives_in_time and not late.done():
                late.set_result(None)

        def __array__(self, *_, **__):
            seen.append("end")
            if not late.done():
                late.set_result(None)
            return np.ones(1, np.float32)

    trainer = SimpleNamespace(advance=lambda *_: (seen.append("start"), Running()))
    schedule = Schedule(Split(8, 0, 0), 0, 4, 0, 1)
    loop = TrainingLoop(schedule, trainer, None, History())
    loop.run(zip(schedule.batches(range(1)), (first, late), strict=False))
    assert seen == events
