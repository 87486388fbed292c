"""What goes wrong while recording is noted, and costs little."""

import re

import numpy as np
import pytest
import torch
from mixtures import LINE, room
from test_devices import NoHostData, NoHostTensors

import torchbss
from torchbss import chunks
from torchbss.data import demo_speech
from torchbss.pipeline import graphs
from torchbss.pipeline.inspection import Inspect, deferred

RATE, SECONDS = 16000, 8
TIME = np.arange(SECONDS * RATE) / RATE
NOISE = np.random.default_rng(0).normal(size=(3, len(TIME)))


def scene(channels=3):
    return room(mics=LINE[:channels], seconds=SECONDS, rt60=0.25)


def during(start, stop=SECONDS):
    return (start <= TIME) & (stop > TIME)


def on(channel, change):
    def spoil(x):
        x[channel] = change(x[channel])
        return x

    return spoil


def sdr(sources, channels, start=0):
    own, first = scene(channels), round(start * RATE)
    return type(own)(own.mixture, own.references[:, first:], own.mic_positions).sdr(sources[:, first:])


def inspected(**options):
    """A quick method behind the stage."""
    layer = torchbss.Separator(RATE, 2, "auxiva", **{"n_iter": 3, **options})
    layer.recipe.insert("inspect", Inspect(), after=None)
    return layer


# channels, what happens, the first note, from when on the score counts, and the dB that it may lose
MISHAPS = {
    "thump": (3, lambda x: x + [[9], [6], [8]] * np.exp(-TIME / 0.04), "the recording is very loud from 0.00", 0.5, 2),
    "bang": (2, lambda x: x + 3 * NOISE[:2] * during(1, 1.2), r"the recording is very loud from (0.9|1.0)", 1.5, 2),
    "wind": (3, on(1, lambda x: x + NOISE[0] * during(2, 3)), r"channel 1 is disturbed from (1.9|2.0)", 0, 2),
    "overload": (3, lambda x: (x * (1 + 30 * during(1, 1.4))).clip(-0.6, 0.6), "channel 0 is clipped from 1.0", 2, 3),
    "dropout": (2, on(1, lambda x: x * ~during(1, 1.5)), "channel 1 is absent from 1.00 to 1.50 s", 2, 2),
    "offset": (3, on(2, lambda x: (x + 0.2) * ~during(1, 1.5)), "channel 2 is absent from 1.00 to 1.50 s", 0, 2),
    "many gaps": (3, on(1, lambda x: x * (TIME % 0.3 > 0.01)), r"channel 1 is absent at .* \d+ more times", 0, 1.5),
    "stereo gaps": (2, on(0, lambda x: x * (TIME % 0.3 > 0.01)), r"channel 0 is absent at .* \d+ more times", 0, 2),
    "slight gain": (3, on(1, lambda x: x * (1 + 0.06 * during(4))), r"channel 1 changes its gain by \+0\.[45]", 0, 1),
    "reference dies": (3, on(0, lambda x: x * during(0, 4)), "channel 0 is absent from 4.00 to 8.00 s", 4.5, 6.5),
    "unplugged": (3, on(1, lambda x: np.where(during(5), 1e-4 * NOISE[0], x)), r"channel 1 is absent from 4\.9", 0, 5),
    "late": (3, on(2, lambda x: np.roll(x, 80)), r"channel 2 is late by (4\.[89]|5)", 0, 1.5),
    "gain": (
        3,
        on(1, lambda x: x * (1 + during(3))),
        r"channel 1 changes its gain by \+(6|5\.9|6\.1) dB at (3.0|2.9)",
        0,
        2,
    ),
    "slip": (
        2,
        on(1, lambda x: np.where(during(5), np.roll(x, 16), x)),
        r"channel 1 .* delay .* \+1 ms at (5.0|4.9)",
        0,
        3,
    ),
}


@pytest.mark.parametrize("name", MISHAPS)
def test_a_mishap_is_named_and_costs_little(name):
    channels, spoil, note, start, loss = MISHAPS[name]
    x = scene(channels).mixture
    found = torchbss.solve(np.float32(spoil(x.copy())), RATE, 2, "blind")
    assert re.match(note, found.notes[0]), found.notes
    assert sdr(found.sources, channels, start) > sdr(torchbss.separate(x, RATE, 2, "blind"), channels, start) - loss


@pytest.mark.parametrize("kind", ["processed", "loopback"])
def test_a_channel_that_is_no_microphone_is_left_out_and_another_is_the_reference(kind):
    x = scene().mixture
    other = (3 + 2 * np.sin(3 * TIME)) * np.roll(x.mean(0), 400) if kind == "processed" else demo_speech(3, SECONDS)[2]
    found = torchbss.solve(np.float32([other, *x]), RATE, 2)
    assert found.notes == ["channel 0 is not a raw microphone, and is left out"] and sdr(found.sources, 3) > 12
    np.testing.assert_allclose(found.sources.sum(0) + found.background, x[0], atol=1e-5)


def test_a_dead_channel_or_a_muted_stretch_costs_no_more_than_cutting_it_out():
    x, half = scene().mixture, 4 * RATE
    dead, dropped = (torchbss.separate(own, RATE, 2, "blind") for own in (x * np.float32([[1], [1], [0]]), x[:2]))
    assert sdr(dead, 3) > sdr(dropped, 3) - 0.5
    first = type(scene())(x, scene().references[:, : half - RATE // 2], None)
    muted, cut = (
        first.sdr(torchbss.separate(own, RATE, 2, "blind")[:, : half - RATE // 2])
        for own in (on(0, lambda x: x * during(0, 4))(x.copy()), x[:, :half])
    )
    assert muted > cut - 1


def test_the_last_channel_carries_on_and_the_background_stays_small():
    x = scene(2).mixture
    found, late = torchbss.solve(np.float32([x[0] * during(0, 5), x[1]]), RATE), during(5.5)
    assert np.corrcoef(found.sources.sum(0)[late], x[0, late])[0, 1] > 0.7
    assert found.sources[:, late].std(1).min() > 0.2 * x[0].std() > found.background[late].std()


def test_a_shout_stays_with_its_talker():
    own = scene(2)
    gain = 1 + 20 * np.exp(-(((TIME - 3) / 0.15) ** 2))
    found, loud = torchbss.solve(np.float32(own.mixture * gain), RATE), during(2.8, 3.2)
    assert "very loud" in found.notes[0]
    assert found.background[loud].std() < 0.2 * found.sources.sum(0)[loud].std()


def one_talker_then_another():
    """At one distance in a dry room, so that the second sounds much like the first with a delay."""
    return np.hstack([room((azimuth,), ((-0.02, 0, 0), (0.02, 0, 0)), 0.15, SECONDS).mixture for azimuth in (50, 125)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: scene(3).mixture,
        lambda: scene(2).mixture[:, RATE : 2 * RATE],
        lambda: np.pad(scene(2).mixture, ((0, 0), (2 * RATE, RATE))),
        lambda: np.round(scene(2).mixture * 200),
        lambda: room(mics=((-0.5, 0, 0), (0.5, 0, 0)), azimuths=(20, 150)).mixture,
        lambda: np.array([[1, 0.2], [0.3, 1]]) @ demo_speech(2, 6),
        lambda: np.array([[1, 0.5], [0, 1]]) @ (demo_speech(2, SECONDS) * [during(0), during(0, 5)]),  # panned hard
        lambda: NOISE,
        one_talker_then_another,
    ],
)
def test_a_sound_recording_gives_no_note_and_the_same_bits(make):
    layer, x = inspected(), torch.as_tensor(make())
    found = layer.solve(x)
    del layer.recipe["inspect"]
    assert found.notes == [] and torch.equal(found.sources, layer(x))


def spoiled():
    x = on(0, lambda x: x * ~during(1, 2))(on(2, lambda x: np.roll(x, 64))(scene().mixture.astype(float)))
    return torch.tensor(x + 5 * NOISE * during(3, 3.2))[:, : 5 * RATE]


def test_items_of_a_padded_batch_get_what_they_get_alone():
    layer, items = inspected(), [torch.tensor(scene().mixture).double(), spoiled(), spoiled().flip(0)[:, 777:]]
    batch = torch.stack([torch.nn.functional.pad(item, (0, len(TIME) - item.shape[1]), value=9) for item in items])
    found = layer.solve(batch, [item.shape[1] for item in items])
    alone = [layer.solve(item) for item in items]
    assert (
        found.notes == [f"item {k}: {note}" for k, own in enumerate(alone) for note in own.notes]
        and len(alone[1].notes) == 3
    )
    for y, own in zip(found.sources, alone, strict=True):
        torch.testing.assert_close(y[:, : own.sources.shape[1]], own.sources, rtol=0, atol=1e-6)
        assert not y[:, own.sources.shape[1] :].any()


def with_short_gaps():
    return torch.tensor(on(1, lambda x: x * (TIME % 0.7 > 0.01))(scene(2).mixture.astype(float)))[:, : 3 * RATE]


@pytest.mark.parametrize("make", [spoiled, with_short_gaps])
def test_a_repair_is_differentiable_and_linear(make):
    layer, x = inspected(n_fft=512), make().requires_grad_()
    direction = scene().mixture[0, : x.shape[1]].astype(float)[::-1].copy()
    direction = torch.tensor(direction) * (x.detach() != 0)
    layer(x).square().sum().backward()
    with torch.no_grad():
        up, down = (layer(x + step * direction).square().sum() for step in (1e-6, -1e-6))
        found = layer.solve(x)
        torch.testing.assert_close(found.apply(direction) + found.apply(x - direction), found.sources)
    assert float((x.grad * direction).sum()) == pytest.approx(float(up - down) / 2e-6, rel=0.02)


def test_a_long_recording_gets_each_note_once_with_its_own_time(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SECONDS", 10)
    x = np.tile(scene().mixture, 5)
    x[1, 13 * RATE :] *= 2
    x[2, 17 * RATE :] = 0
    found = torchbss.solve(x, RATE, 2, "blind")
    assert re.fullmatch(r"channel 1 changes its gain.* at (12.9|13.0)\d s", found.notes[0])
    assert found.notes[1:] == ["channel 2 is absent from 17.00 to 40.00 s"]
    scores = [scene().scores(part) for part in np.split(found.sources, 5, 1)]
    assert min(score[0] for score in scores) > 10 and len({tuple(score[2]) for score in scores}) == 1


def test_a_graph_holds_the_search_for_faults_and_gives_way_when_there_is_one(monkeypatch):
    layer, x = inspected(), torch.empty(2, 3, RATE, device="meta")
    with NoHostData(), NoHostTensors(), deferred(x.new_zeros((), dtype=torch.bool)):
        assert layer(x).is_meta

    monkeypatch.setattr(graphs, "_capture", lambda separator, inputs: lambda: separator(*inputs))
    graphed, sound = torchbss.Graphed(layer), torch.tensor(scene().mixture[:, : 5 * RATE]).double()
    for x, alarmed in [(spoiled(), True), (sound, False)]:
        assert torch.equal(graphed._replay(x, None), layer(x))
        assert [bool(alarm) for *_, alarm in graphed._graphs.values()] == [alarmed]
