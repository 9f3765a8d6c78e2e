"""How a worker_init_fn could reach and seed a private generator."""

from types import ModuleType

from loaderdoctor.model.harms import Seeding
from loaderdoctor.objects.ownership import is_user_class
from loaderdoctor.objects.places import place_of
from loaderdoctor.objects.trail import UNNAMEABLE
from loaderdoctor.objects.walk import defines, is_a
from loaderdoctor.probe.check.generators import Generator


def how_to_seed(generator: Generator) -> Seeding | None:
    """None if no expression leads to it from get_worker_info() or from an import."""
    steps = generator.step.from_root()
    module = steps[0].edge if is_a(steps[0].obj, ModuleType) else None
    if generator.is_global or not (module or steps[0].edge == "dataset"):
        return None
    # An albumentations pipeline has several generators, and one method that seeds them all.
    pipelines = (
        step
        for step in steps
        if defines(step.obj, "set_random_seed") and not is_user_class(type(step.obj))
    )
    step = next(pipelines, generator.step)
    if step.safe_path != step.path or any(one.edge == UNNAMEABLE for one in step.upwards()):
        return None
    call = (
        generator.seeding_code if step is generator.step else "{it}.set_random_seed({seed} % 2**32)"
    )
    return Seeding(place_of(step), call, module)
