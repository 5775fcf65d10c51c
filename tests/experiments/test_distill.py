import json
import shutil

import jax
import numpy as np
import pytest

import gshard_moe
from gshard_moe import Trainer, Translator
from gshard_moe.experiments import translations
from gshard_moe.experiments.distill import _on_tokens
from gshard_moe.kernels import divergence
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record, Teacher
from gshard_moe.training import Distillation
from tests import small
from tests.commands import command, metrics, settings
from tests.released.observe import in_copy
from tests.stored import call, contents, in_process

SMALL = settings("model.encoder_layers=1", "model.decoder_layers=1", "train.eval_every=0")


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_divergence_is_that_of_the_softened_distributions(temperature):
    student, teacher = small.model("model.dropout=0", "model.num_experts=1"), small.model()
    objective = Distillation(small.config().train, "", weight=0.25, temperature=temperature)
    batch, key_B = small.batch(), jax.random.split(jax.random.key(0), 32)

    @jax.jit
    def run(student, teacher):
        logits = [model.embedding.logits(model(batch)[0]) for model in (student, teacher)]
        return objective(student, batch, key_B, teacher).terms["divergence"][:2], logits

    (total, weight), logits = run(student, teacher)
    q_NV, p_NV = (jax.nn.softmax(x[batch["target_segment"] > 0] / temperature) for x in logits)
    np.testing.assert_allclose(total, np.sum(p_NV * np.log(p_NV / q_NV)), rtol=1e-4)
    assert weight == 0.25 * temperature**2


@pytest.mark.parametrize("family", ["gshard", "marian"])  # the second has an output bias
def test_the_divergence_has_the_gradients_of_the_whole_logits(family):
    layer = small.model(f"model.architecture={family}", "model.num_experts=1").embedding
    teacher_layer = jax.tree.map(lambda w: 2 * w, layer)
    x_BLM, teacher_BLM = jax.random.normal(jax.random.key(0), (2, 3, 8, layer.table.shape[1]))
    real_BL = np.arange(8) < np.array([[8], [3], [0]])

    def whole(layer, x_BLM):
        q_NV = jax.nn.softmax(layer.logits(x_BLM)[real_BL] / 2)
        p_NV = jax.nn.softmax(teacher_layer.logits(teacher_BLM)[real_BL] / 2)
        return 3 * (p_NV * jax.numpy.log(p_NV / q_NV)).sum()

    def chunked(layer, x_BLM):
        student, teacher = layer.factors(x_BLM, 2.0), teacher_layer.factors(teacher_BLM, 2.0)
        return 3 * divergence.divergence_sum(student, teacher, real_BL, layer.vocab_size)

    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(layer, x_BLM) for f in (chunked, whole))
    for ours, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("inherit", [True, False])
def test_a_student_starts_with_the_teachers_weights_that_fit_it(trained, tmp_path, inherit):
    teacher = TrainedModel.load(trained)
    options = {"teacher": str(trained), "inherit": inherit}
    train = teacher.config.train.updated(objective="distillation", objective_options=options)
    config = teacher.config.updated(model=teacher.config.model.dense(), train=train)
    with Trainer(config, tmp_path / "student", vocabulary=teacher.vocabulary) as trainer:
        own = dict(jax.tree.leaves_with_path(jax.device_get(trainer.state.weights)))
    theirs = dict(jax.tree.leaves_with_path(teacher.weights))
    others = {path for path, w in own.items() if not np.array_equal(w, theirs.get(path))}
    in_place_of_experts = {path for path in own if own[path].shape != np.shape(theirs.get(path))}
    assert in_place_of_experts and all("feed_forward" in str(x) for x in in_place_of_experts)
    assert others == (in_place_of_experts if inherit else own.keys())


@pytest.mark.parametrize(
    ("setting", "inherits"),
    [
        ("model.heads=1", True),
        ("model.architecture=t5", False),
        ("model.tie_output=false", False),
        ("model.scale_embeddings=false", False),
        ("train.objective_options.inherit=false", False),
    ],
)
def test_weights_that_would_mean_something_else_are_not_inherited(setting, inherits):
    student, teacher = gshard_moe.load_config("tiny", [setting]), gshard_moe.load_config("tiny")
    config = _on_tokens(student, teacher, Teacher("teacher", 1, "", "tokens"))
    assert config.train.objective_options["inherit"] is inherits


@pytest.mark.slow
def test_a_student_resumes_on_a_mesh_with_the_teacher_that_it_began_with(
    run_copy, tmp_path, refusal
):
    shutil.move(run_copy / "checkpoints/600", tmp_path / "later")
    flags = ["distill", f"--teacher={run_copy}", *SMALL]
    whole, resumed = (f"--workdir={tmp_path / name}" for name in ("whole", "resumed"))
    in_process(*flags, whole, "--steps=40"), in_process(*flags, resumed, "--steps=20")
    shutil.move(tmp_path / "later", run_copy / "checkpoints/600")  # as if it had trained on
    log = command(*flags, resumed, "--steps=40", "--cpu_devices=4").stderr
    assert "expert=4" in log and "dense" in log
    curves = [[x["divergence"] for x in metrics(tmp_path / name)] for name in ("whole", "resumed")]
    np.testing.assert_allclose(*curves, rtol=1e-3)
    assert curves[0][-1] < 0.8 * curves[0][0]
    assert json.loads((tmp_path / "resumed/teacher.json").read_text())["step"] == 400
    for flag in "--teacher_step=600", "--method=translations":
        assert "began with --method=tokens and step 400" in refusal(*flags, resumed, flag)

    shutil.rmtree(run_copy / "checkpoints/400")
    assert "no longer keeps" in refusal(*flags, resumed, "--steps=41")
    in_process(*flags, resumed, "--steps=41", "--teacher_step=600")
    assert json.loads((tmp_path / "resumed/teacher.json").read_text())["step"] == 600

    shutil.rmtree(run_copy)  # what is made from a student needs no teacher
    gshard_moe.export(tmp_path / "resumed", tmp_path / "exported")
    children = (
        Record.open(tmp_path / "exported").config,
        gshard_moe.load_run_config(init_from=tmp_path / "whole"),
    )
    for train in (child.train for child in children):
        assert (train.objective, train.objective_options) == ("cross_entropy", {})


@pytest.mark.slow
def test_translations_are_made_once_and_survive_a_failure(trained, tmp_path, monkeypatch):
    lines = [f"vor {i} Tagen" for i in range(10, 40)]
    (tmp_path / "t.de").write_text("\n".join(lines))
    (tmp_path / "t.en").write_text("".join(f"reference number {i}\n" for i in range(30)))
    text = f"data={{train: {{path: '{tmp_path}/t.{{lang}}', weight: 2}}, directions: [xx-en]}}"
    flags = ["distill", f"--teacher={trained}", "--config=tiny", "--num_experts=1", "--steps=2"]
    flags += ["--method=translations", *SMALL, *settings(text)]
    expected, real, asked = Translator.load(trained).translate(lines), Translator.translate, []

    def translate(self, sources, *arguments, **options):
        asked.append(sources[0])
        assert len(asked) != 2, "killed"
        return real(self, sources, *arguments, **options)

    monkeypatch.setattr(translations, "_CHUNK", 12)
    monkeypatch.setattr(Translator, "translate", translate)
    with pytest.raises(AssertionError, match="killed"):
        call(*flags, f"--workdir={tmp_path / 'a'}")
    for name in "aab":
        call(*flags, f"--workdir={tmp_path / name}")
    assert asked == [lines[0], lines[12], lines[12], lines[24]]
    [source] = Record.open(tmp_path / "b").config.data.train
    with open(source.files["de"]) as sources, open(source.files["en"]) as targets:
        assert (sources.read().splitlines(), targets.read().splitlines()) == (lines, expected)
    assert source.weight == 2 and metrics(tmp_path / "b")[-1]["step"] == 2

    # Neither the student nor its export depends on where the student was.
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    call("train", f"--workdir={moved}", "--steps=3")
    shutil.rmtree(moved / "teacher_translations")
    gshard_moe.distill(None, moved, trained, method="translations")
    assert metrics(moved)[-1]["step"] == 3 and len(asked) == 4
    assert list(moved.glob("teacher_translations/*/target"))
    gshard_moe.export(moved, tmp_path / "out")
    [source] = Record.open(tmp_path / "out").config.data.train
    assert source.path == f"{tmp_path}/t.{{lang}}"


@pytest.mark.slow
def test_mbr_chooses_the_translations_and_a_resume_keeps_it(trained, tmp_path, write, refusal):
    lines = [f"{word} {i} Tagen" for word in ("vor", "ohne", "Meter") for i in range(10, 20)]
    table = write("t.tsv", "de\ten\n" + "".join(f"{line}\tthis is {line}\n" for line in lines))
    flags = ["distill", f"--teacher={trained}", f"--workdir={tmp_path / 'a'}"]
    flags += ["--config=tiny", "--num_experts=1", "--method=translations", *SMALL]
    flags += settings(f"data={{train: {table}, directions: [de-en]}}")
    call(*flags, "--steps=2", "--mbr=3", "--mbr_metric=ter")
    call(*flags, "--steps=3")
    teacher = Translator.load(trained)
    [source] = Record.open(tmp_path / "a").config.data.train
    with open(source.files["en"]) as targets:
        learnt = targets.read().splitlines()
    assert learnt == teacher.translate(lines, mbr=3, mbr_metric="ter") != teacher.translate(lines)
    assert "with another --mbr" in refusal(*flags, "--mbr=4")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method=logits"], "tokens or translations"),
        (["--mbr=4"], "Give --method=translations"),
        (["--teacher=nowhere"], "The teacher is missing"),
        (["--teacher_step=7"], "7"),
        (["--config=tiny_lm"], "both translate"),
        (["--set=train.objective_options.weight=2"], "weight is from 0 to 1"),
        (["--set=train.objective_options.inherit=0.5"], "true or false"),
        (["--workdir={teacher}"], "without a teacher"),
    ],
)
def test_mistakes_write_nothing(trained, tmp_path, refusal, flags, words):
    before, flags = contents(trained), [flag.format(teacher=trained) for flag in flags]
    usual = f"--teacher={trained}", f"--workdir={tmp_path / 'student'}"
    assert words in refusal("distill", *usual, *flags)
    assert not (tmp_path / "student").exists() and contents(trained) == before


@pytest.mark.slow
def test_a_teacher_that_routes_by_language_is_told_the_languages(tmp_path):
    sizes = ["model.encoder_layers=1", "model.decoder_layers=1", "model.moe_every=1"]
    sizes += ["train.eval_every=0", "train.log_every=1"]
    routing = (
        "model.routing={encoder_by: source_lang, router: conditional}",
        "model.shared_experts=1",
    )
    teacher = gshard_moe.load_config("tiny", [*sizes, *routing, "train.steps=2"])
    gshard_moe.train(teacher, tmp_path / "teacher")
    student = [*sizes, "model.routing.router=expert_choice", "data.train=[]", "train.steps=2"]
    student.append("data.directions=fr-en")
    gshard_moe.distill(
        gshard_moe.load_config("tiny", student), tmp_path / "a", tmp_path / "teacher"
    )
    assert Record.open(tmp_path / "a").config.model.routing.languages == ("de", "en", "fr")
    assert list(map(str, Record.open(tmp_path / "a").directions)) == ["fr-en"]
    assert metrics(tmp_path / "teacher")[-1]["router/budget"] > 0
    assert metrics(tmp_path / "a")[-1]["router/threshold"] > 0


def test_train_refuses_a_teacher_that_was_retrained_or_is_missing(refusal):
    with in_copy("ffb4b15"):
        flags = "train", "--workdir=student", "--steps=201"
        shutil.rmtree("teacher/checkpoints/200")
        shutil.copytree("sweep/dense/checkpoints/200", "teacher/checkpoints/200")
        assert "This teacher has other weights" in refusal(*flags)
        shutil.rmtree("teacher")
        assert "The teacher is missing" in refusal(*flags)


def test_the_default_student_is_dense_with_the_teachers_flops(trained):
    student, teacher = gshard_moe.load_run_config(teacher=trained), Record.open(trained).config
    assert student.model == teacher.model.dense() and student.data == teacher.data
