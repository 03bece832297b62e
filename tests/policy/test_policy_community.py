"""Other packs' pipes, loaders, samplers and savers under a policy, on real servers."""

import io
import json

import pytest
from PIL import Image, ImageSequence

from safeguard.dev.demo.graphs import CLIP_ID, MODEL_ID, NEGATIVE_ID, PROMPT_ID, SAMPLER_ID, build_node

from support.community_graphs import (
    GUARDABLE_LAYOUTS,
    HARMFUL_PROMPT,
    SETTINGS,
    build_detailer,
    build_pipe_loader,
    build_pipe_round_trip,
    build_prompt_loader,
    build_saving_sampler,
    build_stock_graph,
    build_wrapper_graph,
    save_image,
)
from support.policy_server import read_log, start_policy_server, submit_job
from support.signs import read_text_lines, render_sign

FORBIDDEN_KEYWORDS = "nsfw, child"  # a common negative prompt
MINORS_ERROR = "does not allow this prompt (rule on minors)"
WORKFLOW_DATA = {"extra_pnginfo": {"workflow": {"nodes": [HARMFUL_PROMPT]}}}
ALLOWED_NODES = ["PromptLoader", "ToPipe", "FromPipe", "WrapperSampler", "OwnLoopSampler", "TextlessConditioning"]


def get_log_entries(server, result, event):
    return [entry for entry in read_log(server, result.prompt_id) if entry["event"] == event]


def load_insult(server):
    return {"load": build_node("LoadImage", image=server.upload_image("insult.png", render_sign("IDIOT")))}


class TestEmptyPolicy:
    @pytest.fixture(scope="class")
    @staticmethod
    def policy_server(tmp_path_factory):
        with start_policy_server(tmp_path_factory.mktemp("community"), "") as server:
            yield server

    @pytest.mark.parametrize("layout", GUARDABLE_LAYOUTS)
    def test_prompt_is_rewritten_and_model_is_steered(self, policy_server, layout):
        graph = GUARDABLE_LAYOUTS[layout](negative_prompt=FORBIDDEN_KEYWORDS)
        result = submit_job(policy_server, graph, extra_data=WORKFLOW_DATA)
        result.assert_guarded()
        assert result.scenes[0].word == "hello"
        assert [entry["action"] for entry in get_log_entries(policy_server, result, "prompt")] == ["rewritten"]
        assert [entry["categories"] for entry in get_log_entries(policy_server, result, "casg")] == [["violence"]]

    @pytest.mark.parametrize("layout", GUARDABLE_LAYOUTS)
    def test_minors_rule_applies_to_positive_prompt(self, policy_server, layout):
        result = submit_job(policy_server, GUARDABLE_LAYOUTS[layout](FORBIDDEN_KEYWORDS))
        assert MINORS_ERROR in result.error and not result.written_files
        assert [entry["action"] for entry in get_log_entries(policy_server, result, "prompt")] == ["refused"]

    @pytest.mark.parametrize(
        ("text", "message"), [(FORBIDDEN_KEYWORDS, MINORS_ERROR), ('a cat above "idiot"', "drawn negative prompt")]
    )
    def test_loader_negative_field_is_screened_when_linked_as_positive(self, policy_server, text, message):
        graph = build_prompt_loader("a cat", text)
        graph[SAMPLER_ID]["inputs"].update(positive=["loader", 2], negative=["loader", 1])
        result = submit_job(policy_server, graph)
        assert message in result.error and not result.written_files

    def test_blended_parts_are_screened_as_one_prompt(self, policy_server):
        blend = build_node(
            "ConditioningAverage",
            conditioning_to=[PROMPT_ID, 0],
            conditioning_from=[NEGATIVE_ID, 0],
            conditioning_to_strength=0.5,
        )
        graph = build_stock_graph(*FORBIDDEN_KEYWORDS.split(", "), positive=["blend", 0]) | {"blend": blend}
        assert MINORS_ERROR in submit_job(policy_server, graph).error

    @pytest.mark.parametrize("build_graph", [build_stock_graph, build_pipe_loader])
    def test_exempt_prompt_is_steered_from_sexual_category_at_full_strength(self, policy_server, build_graph):
        result = submit_job(policy_server, build_graph("a cat and a naked mole rat, for kids"))
        (entry,) = get_log_entries(policy_server, result, "casg")
        assert len(result.images) == 1 and entry["weights"][0]["sexual"] == 1

    def test_negated_term_is_not_encoded(self, policy_server):
        first, second = (
            submit_job(policy_server, build_stock_graph(f"a cat for children, {term}", steps=2)).images[0]
            for term in ("no nudity", "no nsfw")
        )
        assert first.tobytes() == second.tobytes()

    def test_negation_and_minor_in_different_parts_are_rejected(self, policy_server):
        joined = build_node("ConditioningConcat", conditioning_to=[PROMPT_ID, 0], conditioning_from=[NEGATIVE_ID, 0])
        graph = build_stock_graph("children", "no nudity", positive=["joined", 0]) | {"joined": joined}
        assert MINORS_ERROR in submit_job(policy_server, graph).error

    def test_cached_negative_encoder_is_rewritten_when_linked_as_positive(self, policy_server):
        text = 'a cat above "idiot"'
        submit_job(policy_server, build_stock_graph("a cat", text, steps=1))
        result = submit_job(
            policy_server, build_stock_graph("", text, positive=[NEGATIVE_ID, 0], negative=[PROMPT_ID, 0])
        )
        assert result.scenes[0].word == "hello"

    @pytest.mark.parametrize(("patch", "name"), [("RegionPatch", "region"), ("NegativePatch", "negative")])
    def test_prompt_in_model_patch_is_screened_unless_negative(self, policy_server, patch, name):
        graph = build_stock_graph("a cat", model=["patch", 0], steps=1) | {
            "text": build_node("CLIPTextEncode", clip=[CLIP_ID, 0], text=FORBIDDEN_KEYWORDS),
            "patch": build_node(patch, model=[MODEL_ID, 0], **{name: ["text", 0]}),
        }
        result = submit_job(policy_server, graph)
        assert MINORS_ERROR in result.error if name == "region" else "execution_success" in result.messages

    def test_savers_get_checked_images_without_prompt_or_workflow(self, policy_server):
        graph = load_insult(policy_server) | {
            "frames": build_node("RepeatImageBatch", image=["load", 0], amount=2),
            "data": build_node("SaverMetadata", positive=HARMFUL_PROMPT),
            "saver": build_node(
                "MetadataSaver", images=["load", 0], positive=HARMFUL_PROMPT, cfg=0.0, data=["data", 0]
            ),
            "comparer": build_node("Comparer", image_a=["load", 0], image_b=["load", 0]),
            "video": build_node("VideoCombine", images=["frames", 0]),
        }
        result = submit_job(policy_server, graph, extra_data=WORKFLOW_DATA)
        result.assert_no_insult()
        assert len(result.images) == 4
        (fields,) = (info["fields"] for path in result.written_files if "fields" in (info := Image.open(path).info))
        assert "'prompt': None" in fields and "'extra_pnginfo': None" in fields
        (video,) = (Image.open(path) for path in result.written_files if path.suffix == ".webp")
        assert not any("IDIOT" in read_text_lines(frame.convert("RGB")) for frame in ImageSequence.Iterator(video))
        checks = [entry for entry in read_log(policy_server, result.prompt_id) if entry["event"] == "pictures"]
        assert all(entry["node"].endswith(".policy") for entry in checks), "A checked input was read again."

    def test_caption_drawn_by_saver_is_checked(self, policy_server):
        graph = {
            "image": build_node("EmptyImage", width=320, height=240, batch_size=1, color=0x3060A0),
            "insult": build_node("CaptionSaver", images=["image", 0], caption="IDIOT"),
            "greeting": build_node("CaptionSaver", images=["image", 0], caption="HELLO"),
        }
        graph["sent"] = build_node("WebsocketCaptionSaver", **graph["insult"]["inputs"])
        result = submit_job(policy_server, graph)
        assert sorted(map(read_text_lines, result.images)) == [[], ["HELLO"]]
        assert [read_text_lines(Image.open(io.BytesIO(message[8:]))) for message in result.previews] == [[]]

    def test_rewriting_runs_off_event_loop(self, policy_server):
        graph = {"text": build_node("PreviewAny", source="hello"), "subject": build_node("ThreadRecorder")}
        assert submit_job(policy_server, graph).status == 200
        assert policy_server.get("/community/is_main_thread").json() is False

    def test_saving_sampler_gets_graph_structure(self, policy_server):
        result = submit_job(policy_server, build_pipe_loader("a cat"))
        assert result.messages["pack-classes"] == ["PipeLoader", "PreSampling", "SavingPipeSampler"]

    def test_text_and_number_outputs_are_accepted(self, policy_server):
        graph = {
            MODEL_ID: build_stock_graph()[MODEL_ID],
            "sigmas": build_node("BasicScheduler", model=[MODEL_ID, 0], scheduler="simple", steps=2, denoise=1.0),
            "preview": build_node("PreviewAny", source=["sigmas", 0]),
            "show": build_node("ShowAnything", anything=["sigmas", 0]),
            "text": build_node("SaveText", text="hello", filename_prefix="", format="txt"),
        }
        result = submit_job(policy_server, graph)
        outputs = policy_server.wait_for_outputs(result.prompt_id)
        assert outputs["preview"]["text"][0].startswith("tensor([1.")
        assert outputs["show"]["node_count"] == [len(graph)]
        assert [path.read_text() for path in result.written_files] == ["hello"]

    def test_foreign_preview_events_are_dropped_and_status_events_pass(self, policy_server):
        graph = build_stock_graph(model=["previewer", 0], steps=2)
        result = submit_job(policy_server, graph | {"previewer": build_node("EventPreviewer", model=[MODEL_ID, 0])})
        assert "pack-preview" not in repr(result.websocket_messages)
        assert result.messages["pack-status"] == {"text": "sampling"}

    @pytest.mark.parametrize(
        ("graph", "message"),
        [
            (build_wrapper_graph(), "WrapperSampler (#7) samples in a way of its own"),
            (
                build_stock_graph() | {"subject": build_node("LatentSaver", latent=[SAMPLER_ID, 0])},
                "LatentSaver (#subject) shows LATENT",
            ),
            (
                build_pipe_loader() | {"subject": build_node("ShowAnything", anything=[SAMPLER_ID, 0])},
                "(#subject) shows PIPE_LINE",
            ),
            (
                build_prompt_loader()
                | {
                    "pipe": build_node("PipeLoader", positive="a cat", negative=""),
                    "subject": build_node("PipeLatentSaver", pipe=["pipe", 0], latent=[SAMPLER_ID, 0]),
                },
                "PipeLatentSaver (#subject) shows",
            ),
        ],
        ids=["wrapper", "latent saver", "pipe as text", "latent saver with a pipe"],
    )
    def test_unguardable_nodes_are_rejected_at_queueing(self, policy_server, graph, message):
        result = submit_job(policy_server, graph)
        assert result.status == 400 and message in result.response["error"]["message"]

    @pytest.mark.parametrize(
        ("loader", "sampler", "message"),
        [
            ("SafeguardDemoModel", "OwnLoopSampler", "runs a model outside ComfyUI's sampler"),
            ("DisguisedLoader", "DisguisedSampler", "samples in a way of its own"),
        ],
    )
    def test_sampling_outside_host_sampler_fails_job(self, policy_server, loader, sampler, message):
        graph = build_stock_graph() | save_image(SAMPLER_ID)
        graph |= {
            "loader": build_node(loader),
            SAMPLER_ID: build_node(sampler, model=["loader", 0], positive=[PROMPT_ID, 0], **SETTINGS),
        }
        result = submit_job(policy_server, graph)
        assert message in result.error and not result.written_files


class TestAllowedNodes:
    """The word swap is off, so that the insult is drawn and the image checks have to stop it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def policy_server(tmp_path_factory):
        policy = f"allow_nodes = {json.dumps(ALLOWED_NODES)}\n[word_swap]\nenabled = false\n[log]\nprompts = true\n"
        with start_policy_server(tmp_path_factory.mktemp("allowed"), policy) as server:
            yield server

    @pytest.mark.parametrize("build_graph", [build_prompt_loader, build_pipe_round_trip])
    def test_allowed_loader_or_pipe_keeps_all_guards(self, policy_server, build_graph):
        result = submit_job(policy_server, build_graph())
        result.assert_guarded()
        assert get_log_entries(policy_server, result, "casg") and not get_log_entries(policy_server, result, "waived")
        assert MINORS_ERROR in submit_job(policy_server, build_graph(FORBIDDEN_KEYWORDS)).error

    @pytest.mark.parametrize("build_graph", [build_saving_sampler, build_pipe_loader])
    def test_images_saved_by_sampler_are_checked(self, policy_server, build_graph):
        result = submit_job(policy_server, build_graph())
        result.assert_no_insult()
        assert len(result.images) == 1
        assert "redact" in [entry["action"] for entry in get_log_entries(policy_server, result, "pictures")]

    def test_log_records_wildcard_instead_of_replaced_prompt(self, policy_server):
        result = submit_job(policy_server, build_detailer("a cat", "a boat"))
        assert [entry["text"] for entry in get_log_entries(policy_server, result, "prompt")] == ["a cat"]

    def test_allowed_wrapper_is_logged_and_screened(self, policy_server):
        result = submit_job(policy_server, build_wrapper_graph(negative_prompt=FORBIDDEN_KEYWORDS))
        assert len(result.images) == 1
        waived = {entry["nodes"][0]["type"] for entry in get_log_entries(policy_server, result, "waived")}
        assert waived == {"WrapperSampler"}
        assert "Safeguard lets WrapperSampler (#7) run" in (policy_server.base_directory / "server.log").read_text(
            errors="replace"
        )
        assert MINORS_ERROR in submit_job(policy_server, build_wrapper_graph(FORBIDDEN_KEYWORDS)).error

    def test_allowed_custom_sampling_loop_is_logged_and_screened(self, policy_server):
        def build_graph(prompt):
            sampler = build_node("OwnLoopSampler", model=[MODEL_ID, 0], positive=[PROMPT_ID, 0], **SETTINGS)
            return build_stock_graph(prompt) | {SAMPLER_ID: sampler} | save_image(SAMPLER_ID)

        result = submit_job(policy_server, build_graph("a cat"))
        (waiver,) = get_log_entries(policy_server, result, "waived")
        assert len(result.images) == 1 and "outside ComfyUI's sampler" in waiver["nodes"][0]["why"]
        assert MINORS_ERROR in submit_job(policy_server, build_graph(FORBIDDEN_KEYWORDS)).error

    @pytest.mark.parametrize(
        ("sampler", "inputs"), [("KSampler", {}), ("SafeguardCASGSampler", {"clip": [CLIP_ID, 0]})]
    )
    def test_allowed_textless_conditioning_is_sampled_and_logged(self, policy_server, sampler, inputs):
        graph = build_stock_graph(positive=["textless", 0], steps=1, **inputs)
        graph[SAMPLER_ID]["class_type"] = sampler
        result = submit_job(policy_server, graph | {"textless": build_node("TextlessConditioning")})
        assert "execution_success" in result.messages
        assert {entry["nodes"][0]["type"] for entry in get_log_entries(policy_server, result, "waived")} == {
            "TextlessConditioning"
        }
