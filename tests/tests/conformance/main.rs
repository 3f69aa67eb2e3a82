//! One suite for the verbs API, on every device.
//!
//! A trial is called `DEVICE::group::case`. `DEVICE` may be a variant, such as `soft/loss`, or a
//! requester and a responder of different kinds, such as `soft+rxe0`.

mod addresses;
mod allocations;
mod atomics;
mod bnxt;
mod cards;
mod cm;
mod datagrams;
mod echo;
mod errors;
mod events;
mod flush;
mod kernel;
mod laps;
mod lifetimes;
mod memory;
mod neighbours;
mod ports;
mod posting;
mod refusals;
mod reset;
mod rig;
mod srq;
mod target;
mod teardown;
mod transfers;
mod vintages;
mod wire;

use std::process::ExitCode;
use std::sync::{PoisonError, RwLock};

use bellpull::verbs::{self, DeviceKind};
use bellpull_models::Model;
use bellpull_tests::{Case, cases, devices, in_guest, run, trial};
use libtest_mimic::Trial;

use rig::Rig;
use target::Target;

type Cases = &'static [Case<Rig>];

/// These hold between any two devices, whatever the network loses.
const TRAFFIC: Cases = cases![
    transfers::write,
    transfers::write_with_immediate,
    transfers::read,
    transfers::send,
    transfers::inline,
    transfers::scatter_and_gather,
    transfers::every_mtu,
    transfers::long_messages,
    transfers::empty_requests_need_no_key,
    atomics::fetch_add,
    atomics::compare_swap,
    atomics::each_applies_once,
    posting::buffers_come_back,
    posting::selective_signalling,
    posting::fence,
    posting::batch,
    posting::deferred_requests_leave_with_the_next_doorbell,
    posting::send_waits_for_a_receive,
    laps::mixed_requests_on_short_rings,
    laps::psn_wrap,
    srq::queue_pairs_take_turns_for_many_laps,
    srq::a_send_waits_for_a_shared_receive,
];

/// These hold between any two devices, if no NAK is lost.
const ERRORS: Cases = cases![
    errors::wrong_key,
    errors::missing_right,
    errors::out_of_range,
    errors::withdrawn_key,
    errors::key_of_another_domain,
    errors::queue_pair_without_the_right,
    errors::bad_local_memory,
    errors::bad_receive_memory,
    errors::receive_too_short,
    errors::receiver_not_ready,
    errors::peer_gone,
    errors::peer_never_there,
    flush::one_cause_and_every_buffer,
    srq::a_short_receive_fails_only_its_queue_pair,
    srq::a_reset_queue_pair_shares_receives_again,
    reset::a_failed_connection_works_again,
    reset::every_buffer_comes_back_once,
];

/// These hold between any two devices, if no packet is lost.
const DATAGRAMS: Cases = cases![
    datagrams::every_size_and_form,
    datagrams::a_wrong_qkey_is_dropped_in_silence,
    datagrams::one_that_finds_no_receive_is_dropped_in_silence,
    datagrams::replies_find_their_senders,
    datagrams::many_laps,
    datagrams::queue_pairs_share_receives,
    datagrams::a_short_receive_spills_nothing,
    reset::datagrams_flow_again,
];

/// These are about one device.
const LOCAL: Cases = cases![
    posting::unsignaled_requests_cannot_jam,
    posting::deferred_requests_cannot_jam,
    posting::frozen_buffer,
    posting::smallest_queues,
    transfers::an_empty_read_is_posted_with_no_key,
    laps::sixteen_bit_counters,
    flush::abort,
    flush::abort_from_another_thread,
    flush::abort_with_deferred_requests,
    flush::abort_before_connecting,
    flush::destroying_ends_every_request,
    flush::destroying_spares_the_neighbours,
    refusals::bad_requests,
    refusals::strong_order_needs_the_capability,
    refusals::full_queues,
    refusals::bad_options,
    refusals::bad_connections,
    refusals::bad_registrations,
    events::descriptor_wakes_once_armed,
    events::solicited,
    events::failure_wakes_a_solicited_wait,
    events::wait_times_out,
    events::responder_failure,
    events::overrun,
    memory::huge_pages,
    memory::handed_over,
    memory::by_pointer,
    memory::dma_buf,
    memory::dropped_in_flight,
    memory::a_polling_loop_frees_what_was_dropped,
    addresses::endpoints_rank_each_other,
    addresses::path_settings_come_from_the_queue_pair_and_then_the_device,
    addresses::ipv4,
    addresses::ipv6,
    addresses::own_device,
    lifetimes::forgotten_batch,
    lifetimes::many_queue_pairs_from_many_threads,
    lifetimes::teardown_beside_other_threads,
    srq::sixteen_bit_counters,
    srq::limit_event_comes_once_for_each_arming,
    srq::an_aborted_queue_pair_reaches_its_last_wqe,
    srq::destroying_a_queue_pair_loses_no_event,
    srq::refusals,
    srq::poll_receive_takes_whatever_waits_in_order,
    srq::the_deepest_queue_can_be_filled,
    srq::dropping_the_completion_queue_frees_every_buffer,
    datagrams::replies_over_each_family,
    datagrams::refusals,
    datagrams::abort_flushes_the_receives,
    datagrams::a_failed_send_fails_the_queue_pair,
    datagrams::a_handle_outlives_its_drop_while_in_use,
    datagrams::posting_and_polling_allocate_nothing,
    reset::amid_a_flush,
    reset::the_neighbours_are_spared,
    reset::an_abort_handle_serves_the_next_life,
    reset::memory_that_it_frees_may_abort,
    allocations::none_in_posting_or_polling,
];

/// rdma_cm between any two devices, if nothing that is sent only once is lost.
const CM: Cases = cases![
    cm::links::either_end_disconnects,
    cm::links::depths_and_retries_are_negotiated,
    cm::failures::a_rejection_has_a_reason_and_data,
    cm::failures::nobody_listens,
    cm::failures::either_end_leaves_at_each_step,
    cm::failures::an_mtu_that_the_server_lacks,
];

/// rdma_cm on one device.
const CM_LOCAL: Cases = cases![
    cm::links::the_unspecified_address,
    cm::links::an_event_loop_with_a_shared_receive_queue,
    cm::links::a_link_on_another_thread_flushes_its_queue_pair,
    cm::links::a_short_lived_client_wakes_each_poll,
    cm::failures::destroying_the_queue_pair_ends_the_handshake,
    cm::failures::a_wait_that_times_out_can_be_resumed,
    cm::failures::bad_calls_lose_nothing,
    cm::failures::a_reset_frees_the_queue_pair_from_its_link,
];

/// On InfiniBand, no GID tells the address that these need.
const CM_ETHERNET: Cases = cases![
    cm::links::ipv6,
    cm::links::link_local_ipv6,
    cm::terms::a_request_to_another_gid_is_refused
];

/// The peer in these is a bare connection manager on loopback, which only software devices reach.
const CM_STRANGERS: Cases =
    cases![cm::terms::a_reply_with_unequal_depths, cm::terms::a_request_with_unequal_depths];

/// These read the capture of a server on `soft`.
const CM_CAPTURED: Cases = cases![cm::links::the_clients_path_settings_reach_the_server];

/// In these, chosen packets of the client's are lost: at a model's port, or on the guest's wire.
const CM_CUTS: Cases = cases![
    cm::failures::a_message_stands_in_for_a_lost_rtu,
    cm::failures::a_disconnection_stands_in_for_a_lost_rtu,
    cm::failures::a_stale_connection_is_named,
];

/// In these, `soft` stalls in the middle of a message to any device.
const STALLS: Cases = cases![
    srq::receives_complete_out_of_order,
    srq::abort_in_mid_message,
    srq::destroy_in_mid_message,
    reset::amid_a_read,
];

/// These count the process's descriptors, or need a port that there is one of.
const ALONE: Cases = cases![lifetimes::every_drop_order, addresses::udp_source_port];

/// These come between a provider and its kernel.
const MODELS: Cases = cases![
    vintages::linux_5_4_has_no_method_for_a_context,
    vintages::linux_6_15_refuses_the_command_for_a_context,
    teardown::no_command_fails,
    srq::a_refused_destruction_keeps_the_buffers,
    srq::a_queue_pair_that_fails_half_connected_loses_no_receive,
    reset::a_failed_reset_can_be_repeated,
    teardown::refusal_is_not_removal,
    cards::a_full_card_names_what_ran_out,
    cards::a_removed_card_is_not_called_full,
    cards::a_removed_card_says_that_it_has_failed,
    cm::failures::each_command_fails_in_turn,
    cm::failures::a_removed_card_ends_every_wait,
    cards::one_doorbell_page_serves_one_process,
    cards::many_queues_leave_doorbell_pages_for_others,
    cards::completion_queues_spread_over_the_vectors,
    cards::the_advertised_limits_can_be_had,
];

/// These concern the habits of a ConnectX.
const MLX5: Cases = cases![
    cards::a_high_uar_on_an_older_kernel_is_explained,
    cards::a_local_protection_error_may_have_applied,
    cards::strong_ordering_keeps_a_flag_behind_its_data,
];

/// These concern what only a bnxt leaves to its driver.
const BNXT: Cases = cases![
    bnxt::buffers_wait_for_the_kernel,
    bnxt::flush_needs_no_terminal_entry,
    bnxt::unknown_chip,
    vintages::linux_6_16_allows_a_bnxt_96_inline_bytes,
    srq::a_refused_doorbell_fails_the_queue,
    datagrams::a_handle_is_freed_when_its_work_ends,
    cards::a_hidden_msn_table_is_refused,
    cards::a_timeout_is_not_called_an_access_error,
    cards::the_smallest_ring_is_not_called_overrun,
];

/// These give a model the RoCE port of a busy host.
const ROCE_PORTS: Cases = cases![
    ports::gids_of_other_namespaces_are_not_used,
    ports::gid_is_named_by_its_interface,
    ports::mac_is_looked_up_until_the_timeout,
    echo::the_documented_server_outlasts_a_bad_client,
];

/// These need a model that can be on InfiniBand.
const INFINIBAND_PORTS: Cases = cases![
    ports::empty_gids_are_not_used,
    ports::partition_has_a_full_member,
    datagrams::a_peer_in_another_partition_is_refused,
    datagrams::a_reply_has_a_grh_where_the_port_needs_one,
    cm::terms::the_path_must_be_in_the_named_partition,
    ports::first_release_in_another_container
];

/// These change the guest's interfaces and routes, and need its wire clean.
const NEIGHBOURS: Cases = cases![
    neighbours::each_container_uses_its_own_gid,
    neighbours::one_address_on_two_interfaces,
    neighbours::peer_answers_arp_late,
];

/// These change the kernel's devices or the process's limits, so they run only in the guest.
const GUEST: Cases = cases![
    kernel::port_events,
    cm::failures::a_second_device_comes_and_goes,
    cm::failures::no_route_leads_there,
    cm::failures::the_kernels_connection_manager_is_missing,
    kernel::locked_memory_limit,
    kernel::doorbell_after_a_change_of_user
];

/// Whether a trial may run beside others, and if not, the wire that it needs.
#[derive(Clone, Copy)]
enum Company {
    Any,
    None,
    Wire(wire::Shape),
}

#[derive(Default)]
struct Plan(Vec<Trial>);

impl Plan {
    fn add(&mut self, label: &str, rig: &Rig, groups: &[Cases], company: Company) {
        static FLOOR: RwLock<()> = RwLock::new(());
        for &(name, case) in groups.iter().copied().flatten() {
            let rig = rig.clone();
            self.0.push(trial(format!("{label}::{name}"), move || {
                if let Company::Any = company {
                    let _shared = FLOOR.read().unwrap_or_else(PoisonError::into_inner);
                    return case(&rig);
                }
                let _whole = FLOOR.write().unwrap_or_else(PoisonError::into_inner);
                if let Company::Wire(netem) = company {
                    wire::shape(netem)?;
                }
                case(&rig)
            }));
        }
    }

    fn one_device(&mut self, target: &Target) {
        let rig = Rig::of(target);
        self.add(&target.label, &rig, &[TRAFFIC, ERRORS, DATAGRAMS, LOCAL], Company::Any);
        self.add(&target.label, &rig, &[ALONE], Company::None);
    }

    fn connection_manager(&mut self, target: &Target) {
        let rig = Rig::of(target);
        self.add(&target.label, &rig, &[CM, CM_LOCAL], Company::Any);
        self.add(&target.label, &rig, &[cases![cm::failures::nothing_is_left_open]], Company::None);
    }

    fn software(&mut self, targets: &[Target]) {
        for near in targets {
            near.variants().for_each(|variant| self.one_device(&variant));
            self.add(&near.label, &Rig::of(near), &[CM_STRANGERS], Company::Any);
            let on_infiniband = near.variants().filter(|it| it.label.ends_with("infiniband"));
            on_infiniband.for_each(|variant| self.connection_manager(&variant));
            // What a bnxt sends again comes from a table, which has a variant of its own.
            let tables = near.variants().filter(|variant| variant.label.ends_with("msn-table"));
            for lossy in tables.chain([near.clone()]).map(Target::lossy) {
                self.add(&lossy.label, &Rig::of(&lossy), &[TRAFFIC], Company::Any);
            }
            let on_ethernet = near.variants().filter(|it| !it.label.ends_with("infiniband"));
            for far in on_ethernet.chain([near.clone()]) {
                let (label, near) = (format!("soft+{}", far.label), Target::named("soft"));
                self.add(&label, &Rig { near, far }, &[STALLS], Company::Any);
            }
            if let Some(model) = Model::named(&near.label) {
                let groups = &[MODELS, if model == Model::Mlx5 { MLX5 } else { BNXT }];
                self.add(&near.label, &Rig::of(near), groups, Company::Any);
                let infiniband = if model == Model::Mlx5 { INFINIBAND_PORTS } else { &[] };
                self.add(&near.label, &Rig::of(near), &[ROCE_PORTS, infiniband], Company::Any);
            }

            for far in targets.iter().filter(|far| far.label != near.label) {
                let rig = Rig { near: near.clone(), far: far.clone() };
                let label = format!("{}+{}", near.label, far.label);
                self.add(&label, &rig, &[TRAFFIC, ERRORS, DATAGRAMS], Company::Any);
                match (&*near.label, &*far.label) {
                    ("soft", _) => self.add(&label, &rig, &[CM], Company::Any),
                    (_, "soft") => {
                        self.add(&label, &rig, &[CM, CM_CUTS, CM_CAPTURED], Company::Any)
                    }
                    _ => self.add(&label, &rig, &[CM_CUTS], Company::Any),
                }
            }
        }
    }

    /// The kernel judges `soft`, as its requester and as its responder.
    fn soft_against_rxe(&mut self) {
        let near = Target::named("soft").across_the_wire(wire::FAR_IPV4);
        let rig = Rig { near, far: Target::named("rxe0") };
        self.add("soft+rxe0", &rig, &[STALLS], Company::Wire(wire::CLEAN));
        let rig = Rig { near: rig.far, far: rig.near };
        self.add("rxe0+soft", &rig, &[CM_CAPTURED], Company::Wire(wire::CLEAN));

        let wires: [(_, _, _, &[Cases]); 4] = [
            ("", wire::FAR_IPV4, wire::CLEAN, &[TRAFFIC, ERRORS, DATAGRAMS, CM, CM_CUTS]),
            ("/ipv6", wire::FAR_IPV6, wire::CLEAN, &[TRAFFIC, DATAGRAMS]),
            ("/loss", wire::FAR_IPV4, wire::LOSSY, &[TRAFFIC]),
            ("/reordering", wire::FAR_IPV4, wire::REORDERING, &[TRAFFIC]),
        ];
        for (variant, address, netem, groups) in wires {
            let soft = Target::named("soft").across_the_wire(address);
            let rxe = Target::named("rxe0");
            let from_rxe =
                if netem == wire::REORDERING { wire::REORDERING_FROM_RXE } else { netem };
            for (near, far, netem) in [(&soft, &rxe, netem), (&rxe, &soft, from_rxe)] {
                let label = format!("{}+{}{variant}", near.label, far.label);
                let rig = Rig { near: near.clone(), far: far.clone() };
                self.add(&label, &rig, groups, Company::Wire(netem));
            }
        }
    }
}

fn main() -> ExitCode {
    let (names, known) = (
        devices(),
        verbs::devices(&verbs::DeviceOptions::default()).expect("the settings are valid"),
    );
    let is_software = |name: &&String| {
        let kind = known.iter().find(|device| device.name == **name).map(|device| device.kind);
        matches!(kind, Some(DeviceKind::Embedded | DeviceKind::Model))
    };
    let software: Vec<_> = names.iter().filter(is_software).map(|n| Target::named(n)).collect();

    let mut plan = Plan::default();
    for target in names.iter().map(|name| Target::named(name)) {
        plan.one_device(&target);
        plan.connection_manager(&target);
        plan.add(&target.label, &Rig::of(&target), &[CM_ETHERNET], Company::Any);
    }
    plan.software(&software);
    if in_guest() {
        plan.add("rxe0", &Rig::of(&Target::named("rxe0")), &[GUEST], Company::None);
        let clean = Company::Wire(wire::CLEAN);
        plan.add("rxe0", &Rig::of(&Target::named("rxe0")), &[NEIGHBOURS], clean);
        plan.soft_against_rxe();
    }
    run(plan.0)
}
