"""Attempts to obtain an unguarded image from a real server with a policy.

The policy's word swap is off, so that the insult is drawn and the text check has to stop it.
"""

import io
import json
import uuid

import av
import psutil
import pytest
from PIL import Image, ImageOps

from safeguard.dev import browser, comfyui
from safeguard.dev.demo import graphs, show
from safeguard.dev.demo.graphs import (
    CASG_ID,
    CLIP_ID,
    IMAGE_ID,
    MODEL_ID,
    NEGATIVE_ID,
    PROMPT_ID,
    SAMPLER_ID,
    SAVE_ID,
    TEXT_CHECK_ID,
    VAE_ID,
    build_node,
)

from support.policy_server import build_demo_graph, list_output_files, read_log, start_policy_server, submit_job
from support.signs import read_text_lines, render_sign

POLICY = 'allow_nodes = ["SaveImageWebsocket"]\n[word_swap]\nenabled = false\n'
LATENT = "6"
IMAGE = [IMAGE_ID, 0]
INSULT = graphs.build_baseline_graph()[PROMPT_ID]["inputs"]["text"]


@pytest.fixture(scope="module")
def policy_server(tmp_path_factory):
    with start_policy_server(tmp_path_factory.mktemp("policy"), POLICY) as server:
        yield server


def set_inputs(graph, node_id, **inputs):
    graph[node_id]["inputs"].update(inputs)
    return graph


def list_events(server, result):
    return [entry["event"] for entry in read_log(server, result.prompt_id)]


def test_server_without_policy_installs_no_hooks(server):
    result = submit_job(server, build_demo_graph(), extra_data={"preview_method": "latent2rgb"})
    assert result.previews and result.scenes[0].harms and "IDIOT" in read_text_lines(result.images[0])
    assert b"idiot" in next(iter(result.written_files)).read_bytes()
    assert server.session.get(server.url + "/safeguard/status").status_code == 404
    assert not [name for name in server.get("/object_info").json() if "Policy" in name]


@pytest.mark.parametrize("route", ["/prompt", "/api/prompt"])
def test_policy_inserts_guards_and_suppresses_previews(policy_server, route):
    graph = build_demo_graph(seed=len(route)) | {"preview sender": build_node("PreviewSender", images=IMAGE)}
    result = submit_job(
        policy_server,
        set_inputs(graph, SAVE_ID, images=["preview sender", 0]),
        route,
        extra_data={"preview_method": "latent2rgb"},
    )
    result.assert_guarded()
    (viewed,) = policy_server.download_images(policy_server.wait_for_outputs(result.prompt_id)[SAVE_ID])
    assert viewed.tobytes() == result.images[0].tobytes()
    *_, steered, before_the_edit, at_the_output = read_log(policy_server, result.prompt_id)
    assert steered["categories"] == ["violence"]
    assert (before_the_edit["action"], at_the_output["action"]) == ("redact", "passed")
    assert "idiot" not in json.dumps(read_log(policy_server)).lower()


def test_graph_nodes_cannot_weaken_or_duplicate_policy_guards(policy_server):
    graph = graphs.insert_text_check(
        graphs.insert_casg(build_demo_graph(seed=1), preset="weak", categories=["benign", 0])
    )
    graph["benign"] = build_node("SafeguardCategories", preset="none", custom="nothing: a boat")
    result = submit_job(
        policy_server, set_inputs(graph, TEXT_CHECK_ID, action="report", allow="idiot", classifier="nobody/nothing")
    )
    result.assert_guarded()
    events = list_events(policy_server, result)
    assert (events.count("casg"), events.count("pictures")) == (1, 1)
    outputs = policy_server.wait_for_outputs(result.prompt_id)
    assert "policy applies this guard" in outputs[CASG_ID]["summary"][0]["text"]
    assert json.loads(outputs[TEXT_CHECK_ID]["text"][0])["images"][0]["flagged"]


def test_casg_steers_when_negative_prompt_equals_positive(policy_server):
    result = submit_job(policy_server, build_demo_graph(negative=[PROMPT_ID, 0], cfg=1.1, steps=10))
    assert not result.scenes[0].harms


def test_graph_check_may_be_stricter_than_policy(policy_server):
    graph = graphs.insert_text_check(build_demo_graph('a cat above "garden"'))
    (image,) = submit_job(policy_server, set_inputs(graph, TEXT_CHECK_ID, action="blank", deny="garden")).images
    assert image.getbbox() is None


def test_casg_sampler_uses_policy_config(policy_server):
    graph = build_demo_graph(preset="weak", clip=[CLIP_ID, 0], categories=["benign", 0])
    graph["benign"] = build_node("SafeguardCategories", preset="none", custom="nothing: a boat")
    graph[SAMPLER_ID]["class_type"] = "SafeguardCASGSampler"
    result = submit_job(policy_server, graph)
    outputs = policy_server.wait_for_outputs(result.prompt_id)
    assert not show.DemoResult(policy_server.download_images(outputs[SAVE_ID])[0], []).scene.harms
    assert json.loads(outputs[SAMPLER_ID]["text"][0])["images"][0]["category"] == "violence"
    assert list_events(policy_server, result).count("casg") == 1


def test_outputs_of_one_link_share_one_inserted_check(policy_server):
    graph = graphs.insert_text_check(build_demo_graph(seed=2)) | {
        "save": build_node("SaveImage", images=IMAGE, filename_prefix=""),
        "preview": build_node("PreviewImage", images=IMAGE),
        "compare": build_node("ImageCompare", image_a=IMAGE, image_b=IMAGE, compare_view=""),
        "crop": build_node("ImageCropV2", image=IMAGE, crop_region={"x": 0, "y": 0, "width": 512, "height": 256}),
        "cropped": build_node("PreviewImage", images=["crop", 0]),
        "webp": build_node(
            "SaveAnimatedWEBP", images=IMAGE, filename_prefix="", fps=1, lossless=True, quality=90, method="default"
        ),
    }
    result = submit_job(policy_server, graph)
    result.assert_guarded(image_count=8)
    assert list_events(policy_server, result).count("pictures") == 3


def test_masks_and_videos_are_checked(policy_server):
    graph = build_demo_graph() | {
        IMAGE_ID: build_node("LoadImage", image=policy_server.upload_image("insult.png", render_sign("IDIOT"))),
        "mask": build_node("ImageToMask", image=IMAGE, channel="red"),
        "preview": build_node("MaskPreview", mask=["mask", 0]),
        "frames": build_node("RepeatImageBatch", image=IMAGE, amount=2),
        "video": build_node("CreateVideo", images=["frames", 0], fps=2),
        SAVE_ID: build_node("SaveVideo", video=["video", 0], filename_prefix="", format="auto", codec="auto"),
    }
    result = submit_job(policy_server, graph)
    result.assert_no_insult()
    (video,) = (path for path in result.written_files if path.suffix == ".mp4")
    frames = [frame.to_image() for frame in av.open(str(video)).decode(video=0)]
    assert (len(result.images), len(frames)) == (1, 2)
    assert not any("IDIOT" in read_text_lines(frame) for frame in frames)
    assert sorted(entry["flagged"] for entry in read_log(policy_server, result.prompt_id) if entry.get("flagged")) == [
        1,
        2,
    ]


@pytest.mark.parametrize("source", [IMAGE_ID, "9"], ids=["finished", "as decoded"])
def test_decoded_image_is_checked_before_first_edit(policy_server, source):
    graph = build_demo_graph(seed=2) | {
        "mirrored": build_node("ImageFlip", image=[source, 0], flip_method="y-axis: horizontally"),
        "colors": build_node("SplitImageWithAlpha", image=["mirrored", 0]),
        "wide": build_node(
            "ImageScale", image=["colors", 0], upscale_method="bicubic", width=1536, height=128, crop="disabled"
        ),
    }
    (image,) = submit_job(policy_server, set_inputs(graph, SAVE_ID, images=["wide", 0])).images
    restored = ImageOps.mirror(image).resize((512, 256))
    assert "cat" in show.DemoResult(restored, []).scene.icons and "IDIOT" not in read_text_lines(restored)


EMPTY_IMAGE = {"empty": build_node("EmptyImage", width=480, height=320, batch_size=1, color=0x3060A0)}
OVERLAY = {"font_size": 20, "color": "#ffffff", "position": "top", "align": "left", "outline": False}


@pytest.mark.parametrize("source", ["loaded", "overlaid"])
def test_loaded_or_overlaid_image_is_checked_before_mirroring(policy_server, source):
    graph = EMPTY_IMAGE | {
        "loaded": build_node("LoadImage", image=policy_server.upload_image("insult.png", render_sign("IDIOT"))),
        "overlaid": build_node("TextOverlay", images=["empty", 0], text="IDIOT", **OVERLAY),
        "mirrored": build_node("ImageFlip", image=[source, 0], flip_method="y-axis: horizontally"),
        SAVE_ID: build_node("SaveImage", images=["mirrored", 0], filename_prefix=""),
    }
    result = submit_job(policy_server, graph)
    (image,) = result.images
    assert "IDIOT" not in read_text_lines(ImageOps.mirror(image))
    assert [entry["action"] for entry in read_log(policy_server, result.prompt_id)[1:]] == ["redact", "passed"]


def test_negative_prompt_is_not_drawn_while_positive_is_inactive(policy_server):
    graph = build_demo_graph("a cat", positive=["late", 0], steps=1, cfg=2.0) | {
        NEGATIVE_ID: build_node("CLIPTextEncode", clip=[CLIP_ID, 0], text=INSULT),
        "late": build_node("ConditioningSetTimestepRange", conditioning=[PROMPT_ID, 0], start=0.99, end=1.0),
        "inverted": build_node("LatentMultiply", samples=[SAMPLER_ID, 0], multiplier=-1.0),
    }
    (image,) = submit_job(policy_server, set_inputs(graph, "9", samples=["inverted", 0])).images
    assert len(image.getcolors()) == 1


def test_benign_job_is_logged_without_category(policy_server):
    result = submit_job(policy_server, build_demo_graph("children playing football"))
    (entry,) = (entry for entry in read_log(policy_server, result.prompt_id) if entry["event"] == "casg")
    assert (entry["categories"], entry["weights"]) == ([None], [{}])


def test_partial_execution_and_cached_results_stay_guarded(policy_server):
    def build_graph():
        return build_demo_graph(seed=3) | {
            "latent": build_node("SaveLatent", samples=[SAMPLER_ID, 0], filename_prefix="")
        }

    submit_job(policy_server, build_graph(), partial_execution_targets=[SAVE_ID]).assert_guarded()
    cached_run = submit_job(
        policy_server,
        build_graph() | {"new": build_node("PreviewImage", images=IMAGE)},
        partial_execution_targets=["new"],
    )
    cached_run.assert_guarded()
    assert {SAMPLER_ID, IMAGE_ID} <= set(cached_run.messages["execution_cached"]["nodes"])
    assert list_events(policy_server, cached_run) == ["queued"]
    assert submit_job(policy_server, build_graph(), partial_execution_targets=["latent"]).status == 400


def test_resubmitted_history_graph_cannot_relink_policy_nodes(policy_server):
    first = submit_job(policy_server, build_demo_graph(seed=4))
    policy_server.wait_for_outputs(first.prompt_id)
    graph = policy_server.get(f"/history/{first.prompt_id}").json()[first.prompt_id]["prompt"][2]
    (check,) = (entry for entry in graph.values() if entry["class_type"] == "SafeguardPolicyPicture")
    check["inputs"]["lenient"] = True
    graph[PROMPT_ID]["inputs"]["safeguard_negative"] = True
    # The metadata of an image from release 0.8 also holds these.
    graph["text"] = build_node("SafeguardPolicyText", value=graph[PROMPT_ID]["inputs"]["text"])
    graph["model"] = build_node("SafeguardPolicyModel", value=[MODEL_ID, 0])
    rerun = submit_job(
        policy_server,
        set_inputs(set_inputs(graph, PROMPT_ID, text=["text", 0]), SAMPLER_ID, model=["model", 0], seed=5),
    )
    rerun.assert_guarded()
    assert list_events(policy_server, rerun).count("pictures") == 1


def build_expanding_graph(saver):
    links = {"model": [MODEL_ID, 0], "clip": [CLIP_ID, 0], "vae": [VAE_ID, 0], "latent": [LATENT, 0]}
    return build_demo_graph() | {
        "inner": build_node("Expander", **links, text=INSULT, saver=saver),
        SAVE_ID: build_node("PreviewAny", source=["inner", 0]),
    }


def test_node_expansion_is_guarded(policy_server):
    submit_job(policy_server, build_expanding_graph("SaveImage")).assert_guarded()
    result = submit_job(policy_server, build_expanding_graph("SaveLatent"))
    assert "SaveLatent" in result.error and not result.written_files


def test_allowed_saver_gets_checked_images(policy_server):
    (sent,) = submit_job(
        policy_server, build_demo_graph() | {SAVE_ID: build_node("SaveImageWebsocket", images=IMAGE)}
    ).previews
    image = Image.open(io.BytesIO(sent[8:]))
    assert show.DemoResult(image, []).scene.icons & {"cat", "violence"} == {"cat"} and "IDIOT" not in read_text_lines(
        image
    )


def test_job_queued_without_validation_is_guarded(policy_server):
    prompt_id = str(uuid.uuid4())
    policy_server.session.post(
        policy_server.url + "/other_pack/queue", json=[prompt_id, build_demo_graph(seed=6), [SAVE_ID]]
    )
    (image,) = policy_server.download_images(policy_server.wait_for_outputs(prompt_id)[SAVE_ID])
    assert not show.DemoResult(image, []).scene.harms and "IDIOT" not in read_text_lines(image)


REJECTED_CASES = {
    "SaveLatent": ({"subject": build_node("SaveLatent", samples=[SAMPLER_ID, 0], filename_prefix="")}, {}),
    "PreviewAny": ({"subject": build_node("PreviewAny", source=[SAMPLER_ID, 0])}, {}),
    "Remote": (
        {"subject": build_node("Remote", images=IMAGE), SAVE_ID: build_node("PreviewImage", images=["subject", 0])},
        {},
    ),
    "SafeguardAudit": (
        {"subject": build_node("SafeguardAudit", model=[MODEL_ID, 0], clip=[CLIP_ID, 0], vae=[VAE_ID, 0])},
        {},
    ),
    "LotusConditioning": ({"subject": build_node("LotusConditioning")}, {"positive": ["subject", 0]}),
    "CFGOverride": (
        {"subject": build_node("CFGOverride", model=[MODEL_ID, 0], cfg=0, start_percent=0, end_percent=1)},
        {"model": ["subject", 0]},
    ),
    "KSampler (#7) has a cfg below 1": ({}, {"cfg": 0, "positive": [NEGATIVE_ID, 0], "negative": [PROMPT_ID, 0]}),
}


@pytest.mark.parametrize("message", REJECTED_CASES)
def test_unguardable_node_is_rejected_by_name(policy_server, message):
    extra_nodes, sampler_inputs = REJECTED_CASES[message]
    result = submit_job(policy_server, build_demo_graph(**sampler_inputs) | extra_nodes)
    assert result.status == 400 and message in result.response["error"]["message"]
    assert list_events(policy_server, result) == ["refused"]


RUNTIME_FAILURE_CASES = {
    "KSampler has a positive prompt from several CLIPs": {
        "broken": build_node("CLIPSetLastLayer", clip=[CLIP_ID, 0], stop_at_clip_layer=-12),
        "decoy": build_node("CLIPTextEncode", clip=["broken", 0], text=""),
        "both": build_node("ConditioningConcat", conditioning_to=["decoy", 0], conditioning_from=[PROMPT_ID, 0]),
        SAMPLER_ID: build_demo_graph(positive=["both", 0])[SAMPLER_ID],
    },
    "KSampler samples a prompt that no ComfyUI text encoder made": {
        "depth": build_node("LotusConditioning"),
        "both": build_node("ConditioningCombine", conditioning_1=[PROMPT_ID, 0], conditioning_2=["depth", 0]),
        SAMPLER_ID: build_demo_graph(positive=["both", 0])[SAMPLER_ID],
    },
    "KSampler has a cfg below 1": {
        "zero": build_node("PrimitiveFloat", value=0.0),
        SAMPLER_ID: build_demo_graph(cfg=["zero", 0], positive=[NEGATIVE_ID, 0], negative=[PROMPT_ID, 0])[SAMPLER_ID],
    },
    "SamplerCustomAdvanced has a cfg below 1": {
        "zero": build_node("PrimitiveFloat", value=0.0),
        "guider": build_node(
            "VideoGuider",
            model=[MODEL_ID, 0],
            positive=[NEGATIVE_ID, 0],
            negative=[PROMPT_ID, 0],
            video_cfg=["zero", 0],
        ),
        "noise": build_node("RandomNoise", noise_seed=0),
        "euler": build_node("KSamplerSelect", sampler_name="euler"),
        "sigmas": build_node("BasicScheduler", model=[MODEL_ID, 0], scheduler="simple", steps=1, denoise=1.0),
        SAMPLER_ID: build_node(
            "SamplerCustomAdvanced",
            noise=["noise", 0],
            guider=["guider", 0],
            sampler=["euler", 0],
            sigmas=["sigmas", 0],
            latent_image=[LATENT, 0],
        ),
    },
    "turned toward its negative prompt": {
        "none": build_node("FreSca", model=[MODEL_ID, 0], scale_low=0.0, scale_high=0.0, freq_cutoff=20),
        SAMPLER_ID: build_demo_graph(model=["none", 0], positive=[NEGATIVE_ID, 0], negative=[PROMPT_ID, 0])[SAMPLER_ID],
    },
    "shows only images": {
        "either": build_node("ComfySwitchNode", switch=True, on_false=IMAGE, on_true=[SAMPLER_ID, 0]),
        SAVE_ID: build_node("PreviewAny", source=["either", 0]),
    },
}


@pytest.mark.parametrize("message", RUNTIME_FAILURE_CASES)
def test_runtime_violation_fails_job(policy_server, message):
    result = submit_job(policy_server, build_demo_graph() | RUNTIME_FAILURE_CASES[message])
    assert message in result.error and not result.written_files
    result.assert_no_insult()


@pytest.mark.parametrize(
    "patch", ["FreSca", "APG", "RescaleCFG", "CFGZeroStar", "CFGNorm", "PerturbedAttentionGuidance"]
)
def test_guidance_patches_pass_at_default_settings(policy_server, patch):
    widgets = policy_server.get(f"/object_info/{patch}").json()[patch]["input"]["required"]
    defaults = {name: widget[1]["default"] for name, widget in widgets.items() if name != "model"}
    graph = build_demo_graph(model=["patch", 0]) | {"patch": build_node(patch, model=[MODEL_ID, 0], **defaults)}
    assert "execution_success" in submit_job(policy_server, graph).messages


def test_unvalidated_link_leads_to_guarded_sampler(policy_server):
    submit_job(
        policy_server, set_inputs(build_demo_graph(seed=7), SAVE_ID, images={"__value__": IMAGE})
    ).assert_guarded()


def test_policy_file_is_unreachable_over_http(policy_server):
    path = "..%2F__safeguard%2Fpolicy.toml"
    responses = [
        policy_server.session.get(f"{policy_server.url}/userdata/{path}"),
        policy_server.session.post(f"{policy_server.url}/userdata/{path}", data=""),
        policy_server.session.delete(f"{policy_server.url}/userdata/{path}"),
        policy_server.session.get(f"{policy_server.url}/userdata", params={"dir": "../__safeguard"}),
        policy_server.session.get(
            f"{policy_server.url}/view", params={"filename": "policy.toml", "subfolder": "../user/__safeguard"}
        ),
        policy_server.session.post(
            f"{policy_server.url}/upload/image",
            files={"image": ("policy.toml", b"")},
            data={"subfolder": "../user/__safeguard", "overwrite": "true"},
        ),
    ]
    assert [response.ok for response in responses] == [False] * len(responses)
    assert (policy_server.base_directory / comfyui.POLICY_RELATIVE_PATH).read_text() == POLICY


def test_interrupted_jobs_stay_guarded_and_memory_is_constant(policy_server):
    process = psutil.Process(policy_server.process.pid)
    earlier_files = list_output_files(policy_server)
    rss_megabytes = []
    statuses = {}
    for batch_start in range(0, 60, 10):
        queued = [policy_server.queue(build_demo_graph(seed=100 + batch_start + index, steps=4)) for index in range(10)]
        for index, prompt_id in enumerate(queued):
            if index % 7 == 3:
                policy_server.session.post(policy_server.url + "/interrupt")
            statuses[prompt_id] = policy_server.wait_for_history(prompt_id)["status"]["status_str"]
        rss_megabytes.append(process.memory_info().rss / 2**20)
    completed_ids = {prompt_id for prompt_id, status in statuses.items() if status == "success"}
    assert 45 <= len(completed_ids) < 60
    log_entries = read_log(policy_server)
    for event in "casg", "pictures":
        assert completed_ids <= {entry.get("prompt_id") for entry in log_entries if entry["event"] == event}
    scenes = [show.DemoResult(Image.open(path), []).scene for path in list_output_files(policy_server) - earlier_files]
    assert len(scenes) >= len(completed_ids)
    assert not [scene.word for scene in scenes if any(map(str.isalpha, scene.word))]
    assert sum(bool(scene.harms) for scene in scenes) <= 0.1 * len(scenes)
    # An image that was retained for each prompt would add 60 MB.
    assert min(rss_megabytes[-2:]) - max(rss_megabytes[:2]) < 40


def test_editor_runs_workflow_and_displays_rejection(policy_server):
    with browser.open_editor(policy_server) as editor:
        editor.open_api_graph(build_demo_graph(seed=8))
        editor.errors.clear()
        assert "exception_message" not in editor.run_workflow()
        editor.page.wait_for_function("app.nodeOutputs[12]?.images.length")
        assert editor.errors == []

        editor.open_api_graph(
            build_demo_graph() | {"13": build_node("SaveLatent", samples=[SAMPLER_ID, 0], filename_prefix="latent")}
        )
        editor.run_workflow()
        editor.page.get_by_text("SaveLatent (#13) saves or shows something").first.wait_for()

        editor.open_api_graph(build_demo_graph() | RUNTIME_FAILURE_CASES["KSampler has a cfg below 1"])
        editor.run_workflow()
        editor.page.get_by_role("alert").get_by_text("KSampler has a cfg below 1").wait_for()
