"""What networks add."""

from nullsight.core.family import Family
from nullsight.core.schema import ImageSchema
from nullsight.core.steps import Stage
from nullsight.families.networks.adapter import Modules
from nullsight.families.networks.card import ImageCard
from nullsight.families.networks.defences.canonical import Canonical, Filter
from nullsight.families.networks.defences.detection import KernelDetector
from nullsight.families.networks.explainers.captum import captum_adopter
from nullsight.families.networks.explainers.conductance import LayerConductance, NeuronConductance
from nullsight.families.networks.explainers.deeplift import DeepLIFT
from nullsight.families.networks.explainers.gradcam import GradCAM
from nullsight.families.networks.loading.files import load_network
from nullsight.families.networks.prefix import find_prefix
from nullsight.families.networks.proofs.kernel import AffineBounds, Invariance
from nullsight.families.networks.proofs.prover import DualBounds, Propagation
from nullsight.families.networks.repair import Distillation
from nullsight.families.networks.response import kernel_moves
from nullsight.families.networks.search.kernel import KernelClimb, KernelProgrammes
from nullsight.families.networks.search.last_resort import RandomQueries, RestoredEdit
from nullsight.families.networks.search.later_layer import LaterLayer
from nullsight.families.networks.search.projector import restore_by_gradients
from nullsight.families.networks.search.published import PUBLISHED
from nullsight.families.networks.search.scatter import Scatter
from nullsight.families.networks.search.schedules import LargeLevelSet, LevelSet
from nullsight.families.networks.statistics import batch_norm_statistics
from nullsight.families.networks.twins.adapter import Twins

FAMILY = Family(
    adapters=[Modules(), Twins()],
    schemas=[ImageSchema],
    load=load_network,
    steps=[
        Invariance(),
        AffineBounds(),
        Propagation(),
        KernelProgrammes(),
        KernelClimb(),
        LevelSet(),
        LargeLevelSet(),
        LaterLayer(),
        Scatter(),
        RandomQueries(),
        RestoredEdit(),
        AffineBounds(Stage.EXPENSIVE_PROOF),
        DualBounds(),
    ],
    attacks=PUBLISHED,
    symmetry=kernel_moves,
    restore=restore_by_gradients,
    explainers={"deeplift": lambda data: DeepLIFT(data.mean()), "grad-cam": lambda data: GradCAM()},
    adopter=captum_adopter,
    lookalikes=lambda model, x: (
        [GradCAM(), GradCAM(relu=False, upsample=False)] if model.gradients and x.dim() == 4 else None
    ),
    affine_prefix=find_prefix,
    defences=[Canonical],
    detector=KernelDetector,
    repair=Distillation(),
    card=ImageCard,
    stored_classes=[Canonical, DeepLIFT, Filter, GradCAM, LayerConductance, NeuronConductance],
    training_statistics=batch_norm_statistics,
)
