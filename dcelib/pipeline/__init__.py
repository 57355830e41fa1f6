"""The one pipeline, as a chain of classes with lazy stages. Each reads only the stages before it.

loading -> signal -> concentration -> input_function -> maps -> compartments -> analysis
"""
