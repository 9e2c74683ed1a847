"""Folders of small vision-language models, with a tokenizer and a processor but no weights."""

import pytest

from tandem.core.media_settings import MediaSettings
from tandem.core.sampling_params import SamplingParams
from tandem.media.connector import MediaContext
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.input_processor import InputProcessor
from tandem.text.renderer import Renderer
from tests.helpers.tiny_models import VOCAB, edit_json
from tests.media.model_folders import add_processor

IMAGE, VIDEO = 320, 321
_EDGES = {"image_start": 322, "image_end": 323, "video_start": 324, "video_end": 325}
_EDGE_IDS = {f"{name}_token_id": token for name, token in _EDGES.items()}


class InputPipeline:
    """Turns messages into a request, as the ingress does. It needs no weights."""

    def __init__(self, folder, length=4000, template=None, vocab=VOCAB, **settings):
        self.renderer = Renderer(folder, vocab, length, template)
        self.input_processor = InputProcessor(self.renderer, media=MediaSettings(**settings))
        self.limits = self.renderer.limits(length)

    def __call__(self, *messages, options=(), params=(), media_context=None, **mm_kwargs):
        options = ChatOptions(mm_processor_kwargs=mm_kwargs, **dict(options))
        messages, params = [Message(**m) for m in messages], SamplingParams(**dict(params))
        return self.input_processor.chat(
            messages, options, params, self.limits, media_context or MediaContext()
        )

    def text(self, request):
        return self.renderer.tokenizer.decode(request.tokens)


def _folder(factory, **config):
    folder = factory.mktemp(config["model_type"])
    edit_json(folder / "config.json", **config)
    return add_processor(folder)


@pytest.fixture(scope="session")
def ernie_folder(tmp_path_factory):
    ids = _EDGE_IDS | {"image_token_id": IMAGE, "video_token_id": VIDEO}
    return _folder(tmp_path_factory, model_type="ernie4_5_vl_moe", **ids)


@pytest.fixture(scope="session")
def baidu_folder(tmp_path_factory):
    return _folder(tmp_path_factory, model_type="ernie4_5_moe_vl", im_patch_id=IMAGE, **_EDGE_IDS)


@pytest.fixture(scope="session")
def idefics3_folder(tmp_path_factory):
    config = {"vision_config": {"image_size": 64, "patch_size": 8}, "scale_factor": 2}
    return _folder(tmp_path_factory, model_type="idefics3", image_token_id=IMAGE, **config)


@pytest.fixture
def ernie(ernie_folder):
    return InputPipeline(ernie_folder)


@pytest.fixture
def idefics3(idefics3_folder):
    return InputPipeline(idefics3_folder)
