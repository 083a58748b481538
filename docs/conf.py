import isonorm

project = "isonorm"
release = isonorm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

smartquotes = False  # or `mode="add"` could not be pasted
default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True, "exclude-members": "extra_repr"}
add_module_names = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 400

html_theme = "furo"
html_title = f"isonorm {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["formulas.css"]
copybutton_exclude = ".linenos, .gp, .go"
