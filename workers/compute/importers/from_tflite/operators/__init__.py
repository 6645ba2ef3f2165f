"""The translators of TFLite's operators. Importing a module registers those that it has."""
