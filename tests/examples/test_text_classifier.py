"""The classifier example against its oracles. Run with `-m slow -s` to see the differences."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ruda import Tensor
from ruda.data import pad_collate
from tests.examples.test_pretrained import assert_within, example

pytestmark = pytest.mark.slow

TEXTS = ["Hi", "Naïve 日本 text, with a\nline break.", "A sentence that goes on. " * 60]


@pytest.fixture
def classifier(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    pytest.importorskip("onnx", reason="the example needs onnx")
    return example("text_classifier", "tokenizers")


def padded(classifier, texts):
    return pad_collate()([(ids, [True] * len(ids)) for ids in classifier.tokenize(texts)])


def test_the_tokens_and_the_body_match_transformers(torch, device, classifier):
    transformers = pytest.importorskip("transformers", reason="MiniLM's oracle is transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier.MODEL)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, max_length=256, return_tensors="pt")
    ids, mask = padded(classifier, TEXTS)
    np.testing.assert_array_equal(ids, inputs["input_ids"].numpy())
    np.testing.assert_array_equal(mask, inputs["attention_mask"].numpy())
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(classifier.MODEL).eval()(**inputs)
    states = classifier.load(device).valid()(Tensor(ids, device), Tensor(mask, device))
    assert_within("MiniLM's hidden states", states, expected.last_hidden_state)


def test_the_example_learns_and_its_file_agrees(classifier, tmp_path, monkeypatch, capsys):
    onnx = pytest.importorskip("onnx", reason="the example needs onnx")
    runtime = pytest.importorskip("onnxruntime", reason="the export's oracle is onnxruntime")
    metrics = pytest.importorskip("sklearn.metrics", reason="F1's oracle is scikit-learn")
    exported, save_onnx = [], classifier.save_onnx

    def save_and_keep(model, inputs, *arguments, **options):
        exported.extend([model, inputs[0]])
        save_onnx(model, inputs, *arguments, **options)

    monkeypatch.setattr(classifier, "save_onnx", save_and_keep)
    monkeypatch.chdir(tmp_path)
    classifier.main([])
    reported = float(re.search(r"macro F1 .*: ([\d.]+)", capsys.readouterr().out)[1])
    onnx.checker.check_model("text_classifier.onnx", full_check=True)
    session = runtime.InferenceSession("text_classifier.onnx")
    model, example_ids = exported

    def logits_of(texts):
        ids, mask = padded(classifier, texts)
        assert all(np.not_equal(ids.shape, example_ids.shape))
        (logits,) = session.run(
            None, {x.name: y for x, y in zip(session.get_inputs(), (ids, mask))}
        )
        ours = model(Tensor(ids, example_ids.backend), Tensor(mask, example_ids.backend))
        assert_within(f"ONNX logits for {ids.shape}", ours, logits)
        return logits

    logits_of(TEXTS[:1])
    logits_of(TEXTS)
    with classifier.text_data.SAMPLE.open() as file:
        texts, labels, names = classifier.text_data.parse(list(file), ("text", "label"))
    train, valid = classifier.split(labels)
    assert sorted([*train, *valid]) == list(range(60))
    assert np.bincount(np.take(labels, valid)).tolist() == [4, 4, 4]
    predicted = logits_of([*texts, TEXTS[0] * 40])[valid].argmax(1)
    expected = metrics.f1_score(np.take(labels, valid), predicted, average="macro")
    assert reported == pytest.approx(expected, abs=1e-4)
    assert reported > 0.8
    assert json.loads(Path("text_classifier.labels.json").read_bytes()) == names


def test_a_missing_folder_is_named_before_training(classifier, tmp_path, capsys):
    with pytest.raises(SystemExit):
        classifier.main(["--out", str(tmp_path / "absent" / "model.onnx")])
    assert "a folder that exists" in capsys.readouterr().err
