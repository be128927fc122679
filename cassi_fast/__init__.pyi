from .ops.backends import backend as backend
from .physics.camera import CASSI as CASSI
from .physics.dispersion import offsets_from_curve as offsets_from_curve
from .physics.gap import GAPStep as GAPStep
from .physics.masks import random_mask as random_mask
from .physics.noise import add_noise as add_noise
from .physics.shearing import shear as shear
from .physics.shearing import unshear as unshear
