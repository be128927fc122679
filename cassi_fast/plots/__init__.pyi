from .page import Page as Page
from .rendering import is_true_colour as is_true_colour
from .rendering import srgb as srgb
from .sheets import save as save
from .sheets import sheet as sheet
