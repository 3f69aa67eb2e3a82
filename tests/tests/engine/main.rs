//! The engine's suite, on every device and every path.
//!
//! A trial is called `DEVICE/PATH::group::case`. `PATH` is `rdma`, `p2p`, or `mixed`, in which
//! the path changes at random between operations.

mod accumulate;
mod atomics;
mod backlogs;
mod child;
mod completion;
mod connecting;
mod deadlines;
mod deliveries;
mod event_loops;
mod failover;
mod faulty_senders;
mod footprint;
mod greetings;
mod keys;
mod layouts;
mod locks;
mod messages;
mod options;
mod ordering;
mod overtaking;
mod pages;
mod quorums;
mod raw;
mod reference;
mod revocation;
mod rig;
mod rights;
mod signals;
mod steady_state;
mod striping;
mod tasks;
mod transfers;
mod watches;

use std::process::ExitCode;

use bellpull_models::Model;
use bellpull_tests::{Case, cases, devices, run, trial};

use crate::rig::{Setting, Way};

type Cases = &'static [Case<Setting>];

/// These hold on any path, and need no atomics.
const TRANSFERS: Cases = cases![
    transfers::every_source_and_size_arrives_whole,
    transfers::slices_in_flight_together_arrive_whole,
    transfers::beyond_the_message_limit,
    transfers::typed_values,
    transfers::batches,
    layouts::strided,
    layouts::vectored,
    pages::match_plain_copies,
    pages::keep_behind_fences_and_ahead_of_signals,
    pages::a_frozen_buffer_goes_to_many_peers,
    completion::means_visible,
    completion::counters,
    completion::events,
    ordering::fences,
    ordering::relaxed_memory,
    overtaking::signals_follow_their_data,
    overtaking::a_fence_holds_more_than_the_next_request,
    signals::wake_a_sleeper,
    watches::a_signal_wakes_a_sleeper_with_its_id,
    footprint::puts_through_a_shallow_queue,
    backlogs::every_kind_gives_what_start_does,
    messages::follow_a_fence_and_leave_signals_their_wakes,
    deliveries::a_signal_covers_earlier_messages,
];

/// These hold on any path.
const ATOMICS: Cases = cases![
    atomics::match_the_reference,
    atomics::apply_in_order,
    atomics::owner_and_peers_reach_an_exact_total,
    accumulate::by_atomics_matches_the_reference,
    accumulate::under_a_lock_matches_the_reference,
    accumulate::four_processes_under_loss,
    signals::from_many_peers_add_up,
];

/// These must know their path.
const ONE_PATH: Cases = cases![
    overtaking::atomics_keep_their_order_over_two_connections,
    keys::bad_bytes,
    keys::bad_requests_post_nothing,
    keys::names,
    connecting::many_look_ups_share_a_peer,
    pages::bad_ones_post_nothing,
    pages::may_overlap_their_targets,
    keys::parts_and_handed_over_memory,
    keys::revocation_fences_an_old_leader,
    keys::revocation_in_mid_operation_is_uncertain,
    transfers::many_peers_on_one_worker,
    transfers::records_connect_without_tcp,
    transfers::messages,
    transfers::statistics,
    signals::through_a_worker_that_only_polls,
    signals::from_the_owner,
    locks::guard_one_path,
    locks::a_no_op_undoes_no_put,
    locks::killed_holder,
    locks::stopped_holder,
    steady_state::transfers,
    steady_state::atomics,
    steady_state::over_a_long_run,
    footprint::no_allocation,
    footprint::unwanted_results_take_no_memory,
    event_loops::descriptor,
    event_loops::tokio_tasks,
    tasks::share_one_worker,
    tasks::exchange_messages_under_pressure,
    watches::changes_merge_and_end_with_their_watch,
    watches::busy_sources_starve_no_other,
    watches::each_source_makes_the_descriptor_readable,
    watches::one_tokio_task_waits_for_all,
    watches::a_signal_through_another_worker_wakes_a_task,
    quorums::bad_input_loses_nothing,
    quorums::need_no_allocation,
    messages::every_source_and_size_comes_whole_and_in_order,
    messages::an_echo_between_sleepers_loses_nothing,
    messages::a_flooding_peer_starves_no_other,
    messages::come_before_the_disconnection,
    messages::a_closed_peer_leaves_its_receives_to_the_next,
    messages::short_ones_need_no_allocation,
];

/// These are about queue pairs.
const RDMA: Cases = cases![
    messages::one_progress_takes_the_completions_between_them,
    messages::a_credit_goes_with_the_answer_or_else_when_the_message_is_dropped,
    rights::the_device_enforces_them,
    revocation::a_stale_key_reaches_no_later_grant,
    revocation::a_key_hears_over_a_later_connection,
    revocation::a_key_hears_through_another_worker,
    revocation::connecting_tells_which_keys_were_revoked_meanwhile,
    transfers::dma_buf,
    striping::over_queue_pairs_and_devices,
    striping::streams_spread_or_keep_to_their_memorys_nics,
    striping::udp_source_ports,
    pages::spread_evenly_over_devices,
    pages::another_engines_span_is_refused,
    pages::stop_at_a_deadline_and_outlive_their_memory,
    pages::a_frozen_buffer_is_read_in_place,
    pages::a_frozen_buffer_waits_in_a_backlog_uncopied,
    ordering::across_paths_and_stripes,
    overtaking::a_mapped_atomic_follows_a_posted_one,
    overtaking::atomics_keep_their_order_over_any_connections,
    overtaking::atomics_keep_their_order_when_a_second_connection_opens,
    overtaking::a_posted_atomic_needs_no_later_call,
    overtaking::a_locked_accumulate_keeps_its_deadline,
    overtaking::atomics_go_on_after_their_connection_ends,
    completion::a_started_flush_ends_with_its_work,
    completion::started_flushes_share_the_last_place_of_a_full_queue,
    completion::started_flushes_wait_behind_a_held_doorbell,
    completion::each_started_flush_covers_the_puts_before_it,
    signals::come_whole_with_their_wake_however_full_the_queue,
    deadlines::end_every_wait,
    deadlines::end_with_their_call_although_it_panics,
    deadlines::never_part_data_from_their_signal,
    deadlines::never_part_data_from_their_signal_for_lack_of_credits,
    event_loops::cancelled_futures,
    watches::an_interrupt_wakes_a_sleeper,
    watches::no_interrupt_is_lost,
    watches::interrupts_merge_and_outlast_other_waits,
    watches::bad_watches_change_nothing,
    watches::a_client_wakes_a_sleeper,
    watches::each_waiting_client_has_an_event,
    watches::a_busy_source_starves_no_other_task,
    quorums::two_of_three_pass_a_stalled_peer,
    quorums::two_of_three_pass_a_failed_peer,
    quorums::end_once_they_are_out_of_reach,
    quorums::survive_a_cancelled_future,
    footprint::idle_waiters_use_no_cpu,
    options::a_secret_that_nothing_would_check,
    options::huge_pages_for_memory_that_exists,
    options::any_inline_limit,
    connecting::one_thread_plays_both_ends,
];

/// The device makes no difference to these.
const CONTROL: Cases = cases![
    connecting::bad_requests_are_refused,
    connecting::silent_servers_delay_no_other,
    connecting::a_dropped_connect_frees_its_peer,
    connecting::a_dropped_connect_leaves_no_message,
    connecting::a_connect_that_is_given_up_makes_room_at_once,
    connecting::a_stopped_peer_delays_no_other,
    connecting::a_full_worker_says_so,
    connecting::a_close_after_a_flush_needs_no_time,
    pages::too_many_to_queue_are_refused_with_the_limit,
    greetings::cross_a_listener_both_ways,
    greetings::cross_in_records,
    greetings::a_server_discards_messages,
    tasks::are_woken_only_when_their_waits_are_over,
    tasks::that_are_cancelled_pass_their_turns_on,
    tasks::that_cancel_a_connect_free_its_peer,
    tasks::end_with_their_runtime_and_the_worker_with_them,
    tasks::leave_an_idle_thread_asleep,
    greetings::a_refusal_gives_its_reason,
    greetings::hooks_see_each_client_come_and_go,
    greetings::a_server_outlives_its_hooks_mistakes,
];

/// These are about the engine's own queues, and need only one device.
const ANY_DEVICE: Cases = cases![
    messages::long_ones_may_cross,
    messages::wait_in_the_backlog_for_a_slow_receiver,
    messages::long_ones_share_a_bounded_memory,
    messages::a_receiver_that_takes_none_ends_every_wait,
    messages::need_both_ends,
    messages::any_mix_keeps_its_order,
    messages::an_event_loop_that_takes_one_is_woken_by_the_next,
    messages::a_long_one_is_complete_although_its_receiver_closes_at_once,
    messages::a_huge_one_holds_up_only_huge_ones,
    deliveries::a_message_of_several_bursts_comes_whole,
    backlogs::keep_atomics_flushes_and_fences_in_order,
    backlogs::a_cancelled_transfer_lands_nothing_later,
];

/// These have backlogs that wait for a NIC.
const BACKLOGS: Cases =
    cases![backlogs::a_stalled_peer_blocks_nothing, backlogs::end_with_their_peer_or_their_key];

/// These send through the device, whatever a worker would do.
const FAULTY_SENDERS: Cases = cases![
    faulty_senders::one_with_no_credit_is_cut_off,
    faulty_senders::a_bad_announcement_ends_only_its_own_link,
    faulty_senders::unknown_kinds_and_stray_notices_are_ignored,
];

/// Only a model can lose its port, or be removed.
const FAILOVER: Cases = cases![
    failover::work_goes_on_whichever_nic_is_lost,
    failover::a_nic_that_returns_is_taken_back,
    failover::an_atomic_is_never_repeated,
    failover::a_frozen_buffer_is_put_whichever_nic_is_left,
    failover::a_silent_path_is_left_after_the_timeout,
    failover::the_last_nic_takes_the_link_with_it,
    failover::a_flap_of_every_port_loses_nothing,
    failover::needs_both_ends,
    failover::memory_can_be_granted_straight_after_a_removal,
    failover::work_that_registers_memory_outlives_a_removal,
    failover::errands_do_not_wait_for_a_move,
    failover::a_connect_outlives_a_port_and_ends_with_a_device,
    failover::a_close_in_mid_move_loses_nothing,
];

/// Failover puts every operation in a backlog, which has its own way of keeping these orders.
const ORDER_WITH_FAILOVER: Cases = cases![
    pages::keep_behind_fences_and_ahead_of_signals,
    overtaking::signals_follow_their_data,
    overtaking::a_fence_holds_more_than_the_next_request,
    deliveries::a_signal_covers_earlier_messages,
];

/// These are about mappings.
const P2P: Cases = cases![keys::revocation_in_mid_copy_counts_as_an_error];

/// These are about a device that its worker drives.
const EMBEDDED: Cases = cases![messages::come_by_the_device_while_a_ring_is_polled];

/// Only a model takes a memfd for a dma-buf.
const MODELS: Cases = cases![
    messages::a_worker_takes_as_many_peers_as_its_device_has_receives,
    revocation::a_stale_key_reaches_no_later_dma_buf,
    pages::to_a_dma_buf_need_one_flushing_read,
    pages::to_a_dma_buf_are_flushed_although_they_time_out
];

/// These need a device that is atomic against the CPU.
const CPU_ATOMICS: Cases = cases![overtaking::a_mapped_atomic_follows_one_from_before_the_mapping];

const RELAXED_ONLY: Cases = cases![ordering::a_nic_that_allows_only_relaxed_ordering];

const CROSSED_PLANES: Cases =
    cases![striping::within_each_plane, ordering::a_fence_orders_buffers_on_another_plane];

const WITHOUT_ATOMICS: Cases = cases![atomics::are_refused_at_set_up];

fn main() -> ExitCode {
    if let Some(status) = child::play_role() {
        return status;
    }
    let mut trials = Vec::new();
    let mut add = |setting: Setting, groups: &[Cases]| {
        for &(name, case) in groups.iter().copied().flatten() {
            let setting = setting.clone();
            trials.push(trial(format!("{}::{name}", setting.label), move || case(&setting)));
        }
    };
    for device in devices() {
        add(Setting::new(&device, Way::Rdma), &[TRANSFERS, ATOMICS, ONE_PATH, RDMA]);
        add(Setting::new(&device, Way::P2p), &[TRANSFERS, ATOMICS, ONE_PATH, P2P]);
        add(Setting::new(&device, Way::Mixed), &[TRANSFERS, ATOMICS]);
        let (rdma, model) = (Setting::new(&device, Way::Rdma), Model::named(&device));
        if device == "soft" {
            add(rdma.clone(), &[CONTROL, CPU_ATOMICS, EMBEDDED]);
            add(rdma.with_failover(), &[TRANSFERS, ATOMICS]);
            add(rdma.clone(), &[ANY_DEVICE, BACKLOGS, FAULTY_SENDERS]);
            add(Setting::new(&device, Way::P2p), &[ANY_DEVICE]);
        }
        if model == Some(Model::Mlx5) {
            add(rdma.variant("adaptive-routing"), &[ANY_DEVICE, BACKLOGS, FAILOVER]);
            add(rdma.variant("adaptive-routing").with_failover(), &[ORDER_WITH_FAILOVER]);
        }
        if model.is_some() {
            add(rdma.clone(), &[MODELS]);
        }
        if matches!(model, Some(Model::Mlx5 | Model::BnxtP7)) {
            add(rdma.clone(), &[FAILOVER]);
        }
        if matches!(model, Some(Model::Mlx5 | Model::BnxtP7)) {
            add(rdma.variant("adaptive-routing"), &[TRANSFERS, ATOMICS, ONE_PATH, RDMA]);
            add(Setting::new(&device, Way::Mixed).variant("adaptive-routing"), &[TRANSFERS]);
        }
        if model == Some(Model::Mlx5) {
            add(rdma.variant("relaxed-only"), &[TRANSFERS, ATOMICS, RELAXED_ONLY]);
        }
        if model == Some(Model::Mlx5) || device == "soft" {
            add(rdma.crossed_planes(), &[TRANSFERS, ATOMICS, CROSSED_PLANES]);
        }
        if model == Some(Model::BnxtP5) {
            add(
                Setting::new(&device, Way::Mixed).variant("no-atomics"),
                &[TRANSFERS, WITHOUT_ATOMICS],
            );
        }
    }
    run(trials)
}
