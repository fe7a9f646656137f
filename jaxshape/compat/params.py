"""The parameters of JAX's primitives, as of jax 0.10.2, 0.11.2 and 0.12.2. Rules were written knowing of no others."""

from collections.abc import Mapping

# A primitive that is not listed has none. `tests/api/test_unknown.py` shows what a new version has added.
# `dot_general_ext` is left out, and so stays opaque: no rule knows its block scales or its sparsity.
_TABLE = """
    approx_top_k: aggregate_to_topk is_max_k k recall_target reduction_dimension reduction_input_size_override;
    argmax argmin: axes index_dtype;
    bitcast_convert_type: new_dtype;
    broadcast_in_dim: broadcast_dimensions shape sharding;
    cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh: accuracy;
    closed_call: call_jaxpr;
    composite: attributes call_jaxpr jaxpr name version;
    concatenate dimension_size: dimension;
    cond: branch_const_counts branch_jaxprs branches branches_platforms index_spec;
    conj: input_dtype;
    conv_general_dilated: batch_group_count dimension_numbers feature_group_count lhs_dilation out_sharding padding
        precision preferred_element_type rhs_dilation window_strides;
    convert_element_type: new_dtype sharding weak_type;
    cumlogsumexp cummax cummin cumprod cumsum: axis reverse;
    custom_jvp_call: call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros;
    custom_linear_solve: const_lengths jaxprs;
    custom_vjp_call: bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros;
    custom_vmap_call: call in_tree out_tree rule;
    dim_as_value: dim;
    dot_general: dimension_numbers out_sharding precision preferred_element_type;
    dynamic_slice: slice_sizes;
    eig: compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs implementation;
    eigh: algorithm lower sort_eigenvalues subset_by_index;
    empty: dtype out_sharding shape;
    empty2: dtype memory_space;
    eval_jaxpr: call_jaxpr jaxpr;
    fft: fft_lengths fft_type;
    from_edtype: dtype;
    gather: dimension_numbers fill_value indices_are_sorted mode out_sharding slice_sizes unique_indices;
    geqp3: use_magma;
    integer_pow: y;
    iota: dimension dtype shape sharding;
    iota_2x32_shape random_split: out_sharding shape;
    jit: compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr keep_unused name out_layouts
        out_shardings;
    lu_pivots_to_permutation: permutation_size;
    ormqr: left transpose;
    pad: padding_config;
    platform_index: platforms;
    polynomial: unroll;
    pvary reduce_and reduce_or reduce_prod reduce_xor: axes;
    qr: full_matrices pivoting use_magma;
    ragged_dot_general: group_offset out_sharding precision preferred_element_type ragged_dot_dimension_numbers;
    random_bits: bit_width num_streams out_sharding shape;
    random_gamma: log_space out_sharding;
    random_poisson: dtype out_sharding;
    random_seed random_wrap: impl;
    raw_bits: shape;
    reduce: computation dimensions jaxpr;
    reduce_max reduce_min reduce_sum: axes out_sharding;
    reduce_precision: exponent_bits mantissa_bits;
    reduce_window: base_dilation consts jaxpr padding window_dilation window_dimensions window_strides;
    reduce_window_max reduce_window_min reduce_window_sum: base_dilation padding window_dilation window_dimensions
        window_strides;
    remat2: differentiated jaxpr policy prevent_cse;
    reshape: dimensions new_sizes sharding;
    rev squeeze: dimensions;
    rng_bit_generator: algorithm dtype out_sharding shape;
    round: rounding_method;
    scan: ft_in ft_out jaxpr length num_carry num_consts reverse unroll;
    scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub: dimension_numbers indices_are_sorted mode
        out_sharding unique_indices update_consts update_jaxpr;
    schur: compute_schur_vectors select_callable sort_eig_vals;
    select_and_gather_add: base_dilation padding select_prim window_dilation window_dimensions window_strides;
    select_and_scatter: padding scatter_consts scatter_jaxpr select_consts select_jaxpr window_dimensions
        window_strides;
    select_and_scatter_add: padding select_prim window_dimensions window_strides;
    shape_assertion: error_message;
    shard_map: check_vma in_specs jaxpr manual_axes mesh newly_manual_axes out_specs;
    slice: limit_indices start_indices strides;
    sort: dimension is_stable num_keys;
    split: axis sizes;
    stack unstack: axis;
    svd: algorithm compute_uv full_matrices subset_by_index;
    symmetric_product: alpha beta;
    tile: reps;
    to_edtype: edtype;
    top_k: axis is_stable k;
    transpose: permutation;
    triangular_solve: conjugate_a left_side lower transpose_a unit_diagonal;
    tridiagonal: lower;
    tridiagonal_solve: perturb_singular;
    while: body_jaxpr body_nconsts cond_jaxpr cond_nconsts cond_spec num_cond_consts;
"""

KNOWN_PARAMS: Mapping[str, frozenset[str]] = {
    name: frozenset(params.split())
    for names, _, params in (row.partition(":") for row in _TABLE.split(";"))
    for name in names.split()
}

# Unless they are None, these ask for more than rules take the primitive to mean.
RESTRICTING_PARAMS = frozenset(["out_dtype", "reduction_order"])
