"""Recipes: every choice that changes the trained model."""

from fastimagenet.recipe.load import builtin_recipes, dump_recipe, load_recipe, override_warnings, parse_recipe
from fastimagenet.recipe.plan import IMAGENET_TRAIN_IMAGES, Epoch, plan_epochs
from fastimagenet.recipe.recipe import Phase, Recipe, RecipeError

__all__ = [
    "IMAGENET_TRAIN_IMAGES",
    "Epoch",
    "Phase",
    "Recipe",
    "RecipeError",
    "builtin_recipes",
    "dump_recipe",
    "load_recipe",
    "override_warnings",
    "parse_recipe",
    "plan_epochs",
]
